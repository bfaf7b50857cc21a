"""The dual GCN's hyperparameters, which can be imported without torch."""

from typing import Literal

from pydantic import Field

from nightrec.schemas import Section


class DualGCNSettings(Section):
    """The hyperparameters of `DualGCN`."""

    variant: Literal["dual", "single", "ipw"] = "dual"
    """`"dual"` has both towers, `"single"` one, and `"ipw"` one weighted by inverse propensity."""
    dim: int = Field(64, ge=1, le=1024)
    """The preference tower's embedding size."""
    layers: int = Field(2, ge=0, le=8)
    """The preference tower's number of graph layers. With 0 it is matrix factorization."""
    exposure_dim: int = Field(64, ge=1, le=1024)
    """The exposure tower's embedding size."""
    exposure_layers: int = Field(1, ge=0, le=8)
    """The exposure tower's number of graph layers."""
    learning_rate: float = Field(0.05, gt=0)
    """Adam's peak learning rate."""
    l2: float = Field(1.2, ge=0)
    """The preference tower's L2 penalty, relative to the summed loss."""
    exposure_l2: float = Field(2.5, ge=0)
    """The exposure tower's L2 penalty, relative to the summed loss."""
    exposure_popularity: float | None = Field(0.5, ge=0, le=1)
    """The exponent with which exposure grows with popularity. If unset, it is learned."""
    exposure_evidence: float = Field(0.6, ge=0)
    """The weight of the exposure logit in a preference score. Use 0 if exposure ignores taste."""
    l2_growth: float = Field(0.5, ge=0, le=1)
    """The exponent with which a node's L2 penalty grows with its degree."""
    user_balance: float = Field(0.0, ge=0, le=1)
    """The exponent with which a click's weight falls with its user's degree."""
    item_balance: float = Field(0.0, ge=0, le=1)
    """The exponent with which a click's weight falls with its item's degree."""
    negative_weight: float = Field(0.05, gt=0, le=1)
    """The loss weight of a user-item pair that is not in the log."""
    impression_weight: float = Field(0.5, gt=0)
    """The loss weight of an impression that was not clicked."""
    impression_trust: float = Field(0.8, ge=0, le=1)
    """The confidence that an item outside a user's logged impressions was not seen."""
    # A magnitude below 1 keeps the loss bounded below.
    spectral: float = Field(0.0, gt=-1, lt=1)
    """The weight of the preference tower's spectral term, as a fraction of `l2`."""
    exposure_spectral: float = Field(0.0, gt=-1, lt=1)
    """The weight of the exposure tower's spectral term, as a fraction of `exposure_l2`."""
    spectral_rank: int = Field(4, ge=1)
    """The spectral term is the gap between this many top singular values and as many next ones."""
    min_propensity: float = Field(0.05, gt=0, le=1)
    """The lower bound to which propensities are clipped."""
    steps: int = Field(300, ge=1)
    """The number of training steps. A warm start takes a quarter of them."""
    patience: int | None = Field(4, ge=1)
    """Stop after this many validations, 20 steps apart, with no gain. If unset, all steps run."""
    negatives: int = Field(128, ge=1)
    """The number of negative items sampled for each user in a step."""
