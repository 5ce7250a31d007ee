"""Reports what a precision does to a model's weights and answers, for `packwell inspect`."""

from dataclasses import dataclass
from pathlib import Path

from packwell.cache.sessions import DRY_RUN
from packwell.errors import InvalidParameter
from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.huggingface.sources import NESTED_ONNX, onnx_file
from packwell.models import Model
from packwell.models.precision import Precision
from packwell.operators.parameters import error_context
from packwell.progress import Progress
from packwell.tasks.comparison import Comparison, compare
from packwell.tasks.encoder import load_folder
from packwell.tasks.folder_model import FolderModel
from packwell.tasks.input_file import InputFile
from packwell.tasks.limits import Limits
from packwell.tasks.pipeline import Pipeline


@dataclass(frozen=True)
class Narrowing:
    """The bytes of a model's cache entries on this CPU, without a precision and with it."""

    precision: Precision
    bytes_without: int
    bytes_with: int
    narrowed: int
    """The layers and tables that the precision changes."""
    answers: Comparison | None


@dataclass(frozen=True)
class PrecisionTrial:
    """Tries a precision on models, under any `adapter`, and with `inputs` on their answers too."""

    precision: Precision
    inputs: InputFile | None = None
    adapter: LocalFolder | None = None

    def run(self, source: Path | LocalFolder, progress: Progress | None = None) -> Narrowing:
        """Load a folder or an ONNX file with and without the precision, and compare the two."""
        plain, narrowed = (self._load(source, each) for each in (None, self.precision))
        answers = self._compare(plain, narrowed, self.inputs, progress) if self.inputs else None
        return Narrowing(
            self.precision, _bytes(plain), _bytes(narrowed), narrowed.narrowed, answers
        )

    def _load(self, source: Path | LocalFolder, precision: Precision | None) -> FolderModel:
        if isinstance(source, LocalFolder):
            folder, graph_file = source, onnx_file(source)
        else:
            path = source.absolute()
            is_nested = path.parent.name == Path(NESTED_ONNX).parent.name
            has_own_settings = path.with_name("config.json").exists()
            place = path.parents[1] if is_nested and not has_own_settings else path.parent
            folder, graph_file = LocalFolder(place), str(path.relative_to(place))
        cache = None if self.inputs else DRY_RUN
        return load_folder(
            folder, graph_file, self.adapter, precision, may_lack_reader=True, cache=cache
        )

    @staticmethod
    def _compare(
        plain: FolderModel, narrowed: FolderModel, file: InputFile, progress: Progress | None
    ) -> Comparison:
        try:
            task, _ = plain.task_and_reader()
        except InvalidParameter as error:
            raise InvalidParameter(
                f"--texts needs a model with a tokenizer or an image processor, and {error}"
            ) from None
        models = Pipeline(plain, Limits()), Pipeline(narrowed, Limits())
        with error_context(str(file.path)):
            return compare(*models, file.inputs(task), list(file.lines), progress)


def _bytes(model: Model) -> int:
    return sum({entry.key: entry.nbytes for entry in model.entries + model.tables}.values())
