"""The registry of shelf classes. The module `base` documents how to add a class."""

from typing import Any

from nightrec.recmodels.data import codec
from nightrec.recmodels.shelves.again import BuyAgainShelf
from nightrec.recmodels.shelves.audience import AudienceShelf
from nightrec.recmodels.shelves.base import Shelf
from nightrec.recmodels.shelves.for_you import ForYouShelf
from nightrec.recmodels.shelves.next import ViewedNextShelf
from nightrec.recmodels.shelves.popular import PopularShelf
from nightrec.recmodels.shelves.recent import RecentShelf
from nightrec.recmodels.shelves.together import BoughtTogetherShelf
from nightrec.schemas import ConfigError

_BUILT_IN_CLASSES: list[type[Shelf]] = [
    ForYouShelf,
    BuyAgainShelf,
    BoughtTogetherShelf,
    PopularShelf,
    AudienceShelf,
    RecentShelf,
    ViewedNextShelf,
]
SHELF_CLASSES = {shelf_class.kind: shelf_class for shelf_class in _BUILT_IN_CLASSES}


def restore_shelf(saved: dict[str, Any]) -> Shelf:
    """Restore a shelf from the decoded result of `Shelf.save`.

    Raises:
        ConfigError: If this version of nightrec does not support the shelf's kind and version.
    """
    shelf_class = SHELF_CLASSES.get(saved["kind"])
    if shelf_class is None or saved["version"] != shelf_class.version:
        raise ConfigError(
            f"The release has a newer shelf of kind `{saved['kind']}` "
            f"(version {saved['version']}).",
            hint="Upgrade nightrec.",
        )
    return codec.validate_tree(shelf_class, saved["fields"])
