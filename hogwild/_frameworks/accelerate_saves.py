"""Under `automatic_checkpoint_naming`, one worker makes each numbered folder, and only once. Others just count it."""

import shutil
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from hogwild.worker import job
from hogwild.worker.share import saves

_save_state = Accelerator.save_state


def _save_state_once(accelerator: Any, *args: Any, **keywords: Any) -> Any:
    project = accelerator.project_configuration
    if project.automatic_checkpoint_naming and job.may_resume() and accelerator.num_processes == 1:
        root = Path(accelerator.project_dir, "checkpoints")
        last = max((int(each.name.partition("_")[2]) for each in root.glob("checkpoint_[0-9]*")), default=-1)
        if not accelerator.is_main_process or (saves.is_repeated() and project.iteration <= last):
            project.iteration += 1
            return root / f"checkpoint_{project.iteration - 1}"
        if project.iteration == last and saves.is_catching_up():  # it may have been killed in the middle of this one
            shutil.rmtree(root / f"checkpoint_{last}")
    return _save_state(accelerator, *args, **keywords)


Accelerator.save_state = _save_state_once
