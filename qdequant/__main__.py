import sys

from qdequant.cli import main

if __name__ == "__main__":
    sys.exit(main())
