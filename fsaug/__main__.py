"""Run the `fsaug` command as `python -m fsaug`."""

from fsaug.cli import main

main()
