"""For `python -m conceptserve`, which is how torchrun starts it."""

from conceptserve.cli.app import main

main()
