"""The frameworks' checkpoints of a model that has tables."""

import lightning as L
import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import hogwild
from hogwild.lightning import HogwildStrategy

pytestmark = pytest.mark.integration
IDS = torch.arange(8) * 10**17 - 3
DATA = DataLoader(TensorDataset(IDS, torch.arange(8), torch.linspace(2, 9, 8)), batch_size=4)


class Scorer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.keyed, self.fixed = hogwild.KeyedEmbedding(1, std=0), hogwild.Embedding(8, 1, std=0)

    def training_step(self, batch, _):
        return ((self.keyed(batch[0]) + self.fixed(batch[1]))[:, 0] - batch[2]).square().sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.3)


def fit(folder, epochs, at=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        strategy=HogwildStrategy(**at or {}), max_epochs=epochs, gradient_clip_val=9, default_root_dir=folder, **quiet
    )
    trainer.fit(model := Scorer(), DATA, **options)
    return trainer, model


@pytest.mark.parametrize("when", ["during the fit", "after it"])
def test_a_checkpoint_has_the_rows_and_their_state(tmp_path, at, when):
    trainer, model = fit(tmp_path / "first", 3, at)
    path = trainer.checkpoint_callback.best_model_path
    if when == "after it":
        trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert_close(Scorer.load_from_checkpoint(path).state_dict(), model.state_dict())
    resumed, whole = fit(tmp_path / "second", 6, ckpt_path=path)[1], fit(tmp_path / "whole", 6)[1]
    assert_close(resumed.state_dict(), whole.state_dict())


def test_the_trainer_of_transformers_resumes_with_its_default_clipping(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.keyed, self.fixed = hogwild.KeyedEmbedding(1, std=0), hogwild.Embedding(8, 1, std=0)

        def forward(self, ids, places, labels):
            return {"loss": ((self.keyed(ids) + self.fixed(places))[:, 0] - labels).square().sum()}

    def train(folder, **options):
        rows = [dict(zip(("ids", "places", "labels"), row, strict=True)) for row in DATA.dataset]
        arguments = transformers.TrainingArguments(
            folder, use_cpu=True, max_steps=6, save_steps=3, learning_rate=0.3, report_to=[], disable_tqdm=True
        )
        hogwild.transformers.Trainer(model := Model(), arguments, train_dataset=rows).train(**options)
        return model.state_dict()

    whole = train(tmp_path / "whole")
    assert whole["keyed.weight"].min() > 0.5
    assert_close(train(tmp_path / "resumed", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-3")), whole)
