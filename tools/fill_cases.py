"""Write each rule's result under `# becomes` in the case files given. Read the diff afterwards."""

import argparse
from pathlib import Path

from qpasses.rewrite.library import Library
from qpasses.testing import run_case
from qpasses.testing.cases import parse_case, split_cases


def fill(path: Path, library: Library) -> None:
    filled = []
    for text in split_cases(path):
        case = parse_case(path, text)
        if case.after is not None:
            result = run_case(case, library.step(case.rule)).text
            text = f"{text.partition('# becomes')[0]}# becomes\n{result}"
        filled.append(text.strip() + "\n")
    path.write_text("\n".join(filled), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    library = Library.installed()
    for path in parser.parse_args().files:
        fill(path, library)


if __name__ == "__main__":
    main()
