"""The objections and forms that more than one runtime's target uses."""
