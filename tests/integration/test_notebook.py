"""In a real Jupyter kernel."""

import re

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT, wait_until

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]


@pytest.fixture
def run_cells(shm, tmp_path):
    """Returns what each cell printed or raised."""

    def run(*cells):
        book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        NotebookClient(book, timeout=300, allow_errors=True).execute(cwd=tmp_path)
        return ["".join(each.get("text") or each.get("evalue", "") for each in cell.outputs) for cell in book.cells]

    yield run
    wait_until(lambda: not list(shm.iterdir()))


CELL = """
import hogwild, torch
model = torch.nn.ParameterList([torch.zeros(1)])
optimizer = hogwild.SGD(model, lr=1{})
for _ in range(3):
    model[0].grad = torch.ones(1)
    optimizer.step()
print("weight", model[0].item())
"""


@pytest.mark.parametrize("options", ["", ", name='mine'", ", fresh=True", ", name='mine', fresh=True"])
def test_a_cell_run_again_starts_again_or_says_how_to(run_cells, options):
    for printed in run_cells(*[CELL.format(options)] * 4):
        assert "weight -3.0" in printed or ("pass fresh=True" in printed and "fresh" not in options)


def test_the_manuals_cells_run_twice(run_cells):
    cells = re.findall(r"```python\n(.*?)```", (ROOT / "docs/notebooks.md").read_text(), re.DOTALL)
    check = "print(model.weight.detach().round(decimals=1).tolist(), type(model) is Line)"
    printed = run_cells(*(each for cell in 2 * cells for each in (cell, check)))
    assert printed[1::2] == ["[[1.0, -2.0, 3.0]] True\n"] * 2 * len(cells), printed
    assert "Warning" not in "".join(printed)


def test_an_interrupt_ends_the_workers_and_leaves_the_kernel_working(run_cells):
    first, second = run_cells(
        """
import hogwild, os, pathlib, signal, time
kernel = os.getpid()
def work():
    pathlib.Path("pid").write_text(str(os.getpid()))
    print("started")
    os.kill(kernel, signal.SIGINT)
    time.sleep(600)
try:
    hogwild.launch(work, workers=1)
except KeyboardInterrupt:
    print("interrupted")
""",
        "print(os.path.exists('/proc/' + open('pid').read()), hogwild.launch(hogwild.rank))",
    )
    assert "[0] started" in first
    assert "interrupted" in first
    assert "False [0, 1]" in second
