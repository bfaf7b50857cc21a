"""The contracts that all layers share: config, tables, stored documents, layout and errors."""

from nightrec.schemas.accounting import Accounting
from nightrec.schemas.checks import Check, Metrics
from nightrec.schemas.config import Config, ModelConfig
from nightrec.schemas.errors import (
    ConfigError,
    DataError,
    NightrecError,
    StoreError,
    TooLittleDataError,
    TrainingError,
)
from nightrec.schemas.manifest import Manifest, Outcome, Promotion
from nightrec.schemas.section import Section
