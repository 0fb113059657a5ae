"""The `netpolicy` command."""

import sys

from netpolicy.extras import MissingExtra, needs_extra


def main() -> None:
    try:
        with needs_extra("infra"):
            from netpolicy.cli import app

            sys.exit(app.main())
    except MissingExtra as error:
        print(f"netpolicy: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
