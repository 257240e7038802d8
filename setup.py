"""Lists the packages. The parts lie beside `hogwild/` but install inside it, so setuptools cannot find them alone."""

from setuptools import find_packages, setup

PARTS = ("protocol", "engine", "server", "worker")
FOLDERS = {"hogwild": "hogwild"} | {f"hogwild.{part}": part for part in PARTS}

setup(
    package_dir=FOLDERS,
    packages=sorted({*FOLDERS, *(f"{name}.{sub}" for name, path in FOLDERS.items() for sub in find_packages(path))}),
)
