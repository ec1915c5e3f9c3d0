"""``python -m aiordma`` is the ``aiordma`` command."""

from aiordma.cli import main

if __name__ == "__main__":
    main(prog_name="aiordma")
