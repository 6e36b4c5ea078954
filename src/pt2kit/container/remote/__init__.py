"""Files behind a URL. Only this package imports fsspec and urllib3, and only when it is used."""

from pt2kit.container.remote.objects import (
    at_one_revision,
    is_remote_folder,
    location_of,
    names_in,
    open_url,
    remove,
    upload,
)

__all__ = ["at_one_revision", "is_remote_folder", "location_of", "names_in", "open_url"]
__all__ += ["remove", "upload"]
