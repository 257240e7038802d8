"""Lists the packages, which pyproject.toml cannot find by itself: the parts lie beside `hogwild/`, but install in it."""

from setuptools import find_packages, setup

PARTS = ("protocol", "server", "worker")
FOLDERS = {"hogwild": "hogwild"} | {f"hogwild.{part}": part for part in PARTS}

setup(
    package_dir=FOLDERS,
    packages=sorted({*FOLDERS, *(f"{name}.{sub}" for name, path in FOLDERS.items() for sub in find_packages(path))}),
)
