"""Every way of building the package gives all of it, though four of its five parts lie outside `hogwild/`."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import ROOT

pytestmark = pytest.mark.slow

OUTER_PARTS = ("protocol", "engine", "server", "worker")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def source_files():
    """What a zip of the source would hold once all is committed, less any links."""
    if (ROOT / ".git").exists():
        names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
        paths = [ROOT / name for name in names]
    else:
        paths = [*ROOT.iterdir(), *(path for part in ("hogwild", *OUTER_PARTS) for path in (ROOT / part).rglob("*"))]
    files = [path for path in paths if path.is_file() and not path.is_symlink() and "__pycache__" not in path.parts]
    return [path.relative_to(ROOT) for path in files]


@pytest.fixture
def checkout(tmp_path):
    for file in source_files():
        (tmp_path / "source" / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, tmp_path / "source" / file)
    return tmp_path / "source"


def help_from(folder):
    """With -S no editable install is set up, which could supply a missing part."""
    libraries = os.pathsep.join([*site.getsitepackages(), site.getusersitepackages()])
    return run(sys.executable, "-S", "-m", "hogwild", "--help", cwd=folder, env=os.environ | {"PYTHONPATH": libraries})


@pytest.mark.long
@pytest.mark.parametrize("links", [False, True], ids=["no links", "the links of make lint"])
@pytest.mark.parametrize("flags", [["--wheel"], []], ids=["from the tree", "from an sdist"])
def test_a_wheel_holds_exactly_the_five_parts(checkout, tmp_path, links, flags):
    expected = {str(file) for file in source_files() if file.parts[0] == "hogwild"}
    expected |= {f"hogwild/{file}" for file in source_files() if file.parts[0] in OUTER_PARTS}
    assert {"hogwild/py.typed", "hogwild/worker/a3c/presets.toml", "hogwild/engine/__init__.py"} <= expected
    for part in OUTER_PARTS if links else ():
        (checkout / "hogwild" / part).symlink_to(Path("..", part))

    run(sys.executable, "-m", "build", "--no-isolation", *flags, "--outdir", tmp_path / "dist", checkout, cwd=tmp_path)

    (file,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(file) as wheel:
        assert sorted(name for name in wheel.namelist() if ".dist-info/" not in name) == sorted(expected)
        wheel.extractall(tmp_path / "installed")
    assert "serve" in help_from(tmp_path / "installed")


def test_the_command_runs_from_a_checkout_with_no_links(checkout):
    assert "serve" in help_from(checkout)
