"""The sections and keys of the config file.

docs/settings.md is generated from the string below each field, by `harness/settings_page.py`.
"""

from nightrec.schemas.config.inputs import (
    ItemColumns,
    ItemsConfig,
    LogColumns,
    LogsConfig,
    TableColumns,
    TableConfig,
    UserColumns,
    UsersConfig,
)
from nightrec.schemas.config.model import EvaluationConfig, EventsConfig, MembersConfig, ModelConfig
from nightrec.schemas.config.pipeline import (
    ChecksConfig,
    ComputeConfig,
    Config,
    ErasureConfig,
    GateConfig,
    ReportConfig,
    RetentionConfig,
    ScheduleConfig,
    TuningConfig,
)
from nightrec.schemas.config.recommender import (
    BUILT_IN_COLUMNS,
    ITEM_AGE,
    ITEM_ID,
    USER_ID,
    RecommenderConfig,
)

__all__ = [
    "BUILT_IN_COLUMNS",
    "ITEM_AGE",
    "ITEM_ID",
    "USER_ID",
    "ChecksConfig",
    "ComputeConfig",
    "Config",
    "ErasureConfig",
    "EvaluationConfig",
    "EventsConfig",
    "GateConfig",
    "ItemColumns",
    "ItemsConfig",
    "LogColumns",
    "LogsConfig",
    "MembersConfig",
    "ModelConfig",
    "RecommenderConfig",
    "ReportConfig",
    "RetentionConfig",
    "ScheduleConfig",
    "TableColumns",
    "TableConfig",
    "TuningConfig",
    "UserColumns",
    "UsersConfig",
]
