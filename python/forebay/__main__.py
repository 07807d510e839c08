"""The `forebay` command."""

import os
import signal
import sys

from forebay import _native


def main() -> None:
    # The command catches Ctrl-C itself. Python's handler would add a traceback at exit.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ["FOREBAY_PYTHON"] = sys.executable  # where bench and preview run a pipeline's map
    sys.exit(_native.main(sys.executable, sys.argv[1:]))


if __name__ == "__main__":
    main()
