import tarfile

import torch
from support import ROOT


class Stored:
    """A new copy of the files in tests/data/b4c6283."""

    def __init__(self, folder):
        with tarfile.open(ROOT / "tests/data/b4c6283/stored.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        self.folder, self.run, self.seen = folder, folder / "run", torch.load(folder / "seen.pt")

    def load(self, name, weights_only=False):
        return torch.load(self.folder / f"pickles/{name}.pt", weights_only=weights_only)
