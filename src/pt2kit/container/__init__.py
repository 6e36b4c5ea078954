"""Zip files and folders as named byte ranges, and an aligned atomic writer. Nothing of PT2."""

from pt2kit.container.files import File
from pt2kit.container.members import Container, Member
from pt2kit.container.opening import open_container, whole_file
from pt2kit.container.output import atomic_output
from pt2kit.container.payloads import Buffer, Payload, Window, read_all, same_bytes
from pt2kit.container.zip_writer import Entry, Zip, write_zip

__all__ = ["Buffer", "Container", "Entry", "File", "Member", "Payload", "Window", "Zip"]
__all__ += ["atomic_output", "open_container", "read_all", "same_bytes", "whole_file", "write_zip"]
