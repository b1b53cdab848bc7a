"""The options of a training run. Unset options are selected automatically."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from app.settings import ClassNames

FROM_SCRATCH = "scratch"
MIXER_ONLY_FIELDS = ("epochs", "batch_size", "learning_rate", "augmentation", "flip", "compile")


class TrainingOptions(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    base_model: str | None = Field(None, serialization_alias="from")
    """a backbone or any torch model, for a linear probe; a Mixer, to fine-tune; or scratch"""
    head_only: bool = False
    """fit only a linear probe, even on a Mixer"""
    target_accuracy: float | None = Field(None, ge=0, lt=1)
    """store the confidence threshold for this accuracy on accepted images, as 0.95; 0 for none"""
    drop_classes: ClassNames = ()
    """remove these classes from the data, and from the model of --overwrite or --from"""
    suspects: Path | None = None
    """write a CSV file of the images, with the most likely label errors first"""
    epochs: PositiveInt | None = None
    """number of passes over the training images"""
    batch_size: PositiveInt | None = None
    """images per optimizer step"""
    learning_rate: float | None = Field(None, gt=0, serialization_alias="lr")
    """peak learning rate"""
    augmentation: float | None = Field(None, ge=0, le=2)
    """data augmentation strength; 1 is full strength"""
    flip: bool | None = None
    """random horizontal flips; on by default, unless one class is the mirror image of another"""
    compile: bool | None = None
    """use torch.compile, which requires a C++ compiler; on by default for long runs with one"""
    seed: int = Field(0, ge=0)
    """random seed for the split, the initial weights and the augmentation"""

    def get_mixer_flags(self) -> list[str]:
        """Return the flags that are set and apply only to training every layer of a Mixer."""
        set_options = self.model_dump(
            include=set(MIXER_ONLY_FIELDS), exclude_none=True, by_alias=True
        )
        return [f"--{name.replace('_', '-')}" for name in set_options]
