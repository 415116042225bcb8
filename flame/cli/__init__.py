"""One file per `flame` subcommand."""
