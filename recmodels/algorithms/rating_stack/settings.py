"""The rating stack's hyperparameters, which can be imported without torch."""

from pydantic import Field, PositiveInt

from nightrec.schemas import Section


class RatingStackSettings(Section):
    """The hyperparameters of `RatingStack`."""

    dot_sizes: tuple[PositiveInt, ...] = (8, 16, 32)
    """The embedding size of each dot-product network."""
    dense_sizes: tuple[PositiveInt, ...] = (4, 8)
    """The embedding size of each dense network."""
    learning_rate: float = Field(0.02, gt=0)
    """Adam's peak learning rate."""
    l2: float = Field(14.0, gt=0)
    """The L2 penalty on the embeddings."""
    steps: int = Field(100, ge=1)
    """The number of training steps, which is raised if needed to cover two epochs."""
    batch_size: int = Field(131_072, ge=1)
    """The maximum number of ratings in a training step."""
