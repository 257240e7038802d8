"""A worker process: `python -m hogwild.worker.a3c SETTINGS_AS_JSON [FOLDER_TO_IMPORT_FROM...]`."""

import sys

from hogwild.protocol.errors import HogwildError, UnreachableError
from hogwild.worker.a3c.notices import one_line_warnings
from hogwild.worker.a3c.settings import UsageError, from_json


def main(settings: str, *folders: str) -> int:
    sys.path += [folder for folder in folders if folder not in sys.path]
    try:
        from hogwild.worker.a3c.training import work  # here, since Ctrl-C may come while torch loads

        with one_line_warnings():
            work(from_json(settings))
    except KeyboardInterrupt:
        return 130
    except (UsageError, HogwildError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, UnreachableError) else 2
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
