"""What a user can say about data that has more than one reading."""

from dataclasses import dataclass

from polu_export.util.options import flag, switch

NO_COLUMN = "none"


@dataclass(frozen=True)
class DataOptions:
    image_column: str | None = flag("The table's column of pictures.", metavar="NAME")
    label_column: str | None = flag(f"Its column of labels, or {NO_COLUMN}.", metavar="NAME")
    split_column: str | None = flag(f"Its column of splits, or {NO_COLUMN}.", metavar="NAME")
    splits: bool | None = flag("Whether folders such as train are splits, not classes.", bool)
    skip_unreadable: bool = switch("List pictures that are broken or missing, and go on.")
