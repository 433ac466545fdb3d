"""Keep names from a model as text."""


def printable(text: object) -> str:
    """The text with line breaks, escape codes and other control characters spelled out."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in str(text)
    )
