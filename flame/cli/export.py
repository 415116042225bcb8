"""`flame export`: a checkpoint as a Hugging Face model."""

from flame.cli.converters import export_main


def main(argv: list[str]) -> int:
    return export_main(argv, "flame export")
