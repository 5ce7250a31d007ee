"""Reads a model's folder that was uploaded as a tar archive."""

import shutil
from pathlib import Path

from packwell.errors import Error, InvalidParameter
from packwell.formats.contents import read_folder
from packwell.store.blobs import BlobStore
from packwell.store.loading.parts_upload import MOST_SIDE_FILES
from packwell.store.loading.sources import OpenSource
from packwell.wire.tar import TarFolder


def read_archive(stored: BlobStore, archive: TarFolder, place: Path, max_bytes: int) -> OpenSource:
    """Unpack an archive at `place`, read it as any folder is read, and remove it again."""
    shutil.rmtree(place, ignore_errors=True)  # A crash may have left one.
    try:
        place.mkdir()
        archive.extract(place)
        contents = read_folder(place, max_bytes)
    except Error as error:  # The sender knows the files by their names within the folder.
        error.args = (str(error).replace(f"{place}/", "").replace(str(place), "the folder"),)
        raise
    finally:
        shutil.rmtree(place, ignore_errors=True)
    if len(contents.side_files) > MOST_SIDE_FILES:
        raise InvalidParameter(f"the folder has more than {MOST_SIDE_FILES} files of settings")
    return OpenSource.of_contents(stored, contents)
