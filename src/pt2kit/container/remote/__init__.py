"""Files behind a URL. Only this package imports fsspec and urllib3, and only when it is used."""

from pt2kit.container.remote.objects import (
    at_one_revision,
    is_current,
    is_remote_folder,
    location_of,
    names_in,
    open_url,
    remove,
)
from pt2kit.container.remote.source import Opening

__all__ = ["Opening", "at_one_revision", "is_remote_folder", "location_of", "names_in"]
__all__ += ["is_current", "open_url", "remove"]
