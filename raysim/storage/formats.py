"""Which format a file or a folder holds, and which of its files are the data. Names decide wherever they can."""

import codecs
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from raysim.core.errors import DataError
from raysim.storage.json_layouts import has_rows
from raysim.storage.split_names import SHARD_NUMBER, SPLITS, Name, Role, roles_of, split_of_folder

BY_CLIENT = ("leaf", "hdf5", "sqlite", "client_images")
TABLES = ("csv", "jsonl", "parquet", "arrow", "npz")
"""The formats in which a file is one table. A workbook counts as CSV, since its sheet is read by the same rules."""
WORKBOOKS = (".xlsx", ".xlsm")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
COMPRESSED = (".gz", ".xz", ".lzma", ".bz2")

_BY_SUFFIX = {
    ".parquet": "parquet",
    ".json": "leaf",
    ".npz": "npz",
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".csv", ".tsv", *WORKBOOKS), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".h5", ".hdf5"), "hdf5"),
    **dict.fromkeys((".sqlite", ".db"), "sqlite"),
}
# Text with these suffixes is the data only where the folder has nothing else that could be.
_TEXT_GROUPS = {
    **dict.fromkeys((".data", ".train", ".test"), "data"),
    **dict.fromkeys((".txt", ".dat", ".tab"), "text"),
}
_UNREAD_TABLES = (".xls", ".xlsb", ".ods", ".numbers", ".sav", ".dta", ".sas7bdat", ".rds")
_FORMATS = (
    "CSV and TSV (.csv, .tsv, .txt), Excel workbooks (.xlsx), JSON (.json, .jsonl), Parquet (.parquet), "
    "Arrow (.arrow), NumPy (.npz), HDF5 (.h5), SQLite (.sqlite), IDX, and folders of images"
)
_NOTES = ("readme", "license", "licence", "citation", "changelog", "requirements", "dataset_info", "dataset_dict")
_LITTER = ("thumbs.db", "desktop.ini", "state.json")
_RESULTS = ("run.json", "search.json", "study.json")
_IDX_NAME = re.compile(r"idx\d?[-._]?ubyte|\.idx\d?$")
_DEEPEST_FOLDER = 4


@dataclass(frozen=True)
class Found:
    format: str
    files: dict[Path, Role]
    """The data, each with a split. For images, these are folders."""
    others: dict[Path, Role] = field(default_factory=dict)
    """Tables that may hold more of the data, which only their content can tell."""
    may_join_others: bool = False
    """Whether the folder has a table for each site, so that one more with the same columns is one more site."""
    doubts: tuple[str, ...] = ()
    """Where the names allow another reading, in which data would be lost."""

    @property
    def splits(self) -> dict[str, list[Path]]:
        by_split = {split: sorted(file for file, role in self.files.items() if role.split == split) for split in SPLITS}
        return {split: files for split, files in by_split.items() if files}


def format_of(path: PurePath) -> str | None:
    name = _unpacked_name(path).name.lower()
    return "idx" if _IDX_NAME.search(name) else _BY_SUFFIX.get(PurePath(name).suffix)


def is_workbook(path: PurePath) -> bool:
    return _suffix(path) in WORKBOOKS


def format_of_file(path: Path) -> str:
    """Return the format in which a file is read when it is named as the source."""
    if format_of(path) == "leaf" and has_rows(path):
        return "jsonl"
    return format_of(path) or ("csv" if _suffix(path) in _TEXT_GROUPS else _format_by_content(path))


def _format_by_content(path: Path) -> str:
    """Return the format of a file whose name gives none: Parquet by its first bytes, or text without a suffix."""
    suffix = _suffix(path)
    if suffix in _UNREAD_TABLES:
        raise DataError(f"{path}: raysim does not read {suffix} files. Save the table as one of these: {_FORMATS}.")
    try:
        with path.open("rb") as file:
            start = file.read(1024)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}.") from None
    if start.startswith(b"PAR1"):
        return "parquet"
    if start.startswith(b"\x80"):
        raise DataError(f"{path} looks like a pickle, which raysim never opens. Save it as one of these: {_FORMATS}.")
    is_text = b"\0" not in start or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    is_structured = start.lstrip().startswith((b"{", b"[", b"<"))  # JSON or XML
    if not suffix and (path.suffix.lower() in COMPRESSED or (is_text and not is_structured)):
        return "csv"
    raise DataError(f"{path}: its name gives no format that raysim reads. Those are {_FORMATS}.")


def plain_name(path: PurePath) -> str:
    """Without the suffixes of the format and the compression."""
    return _unpacked_name(path).stem


def left_out(folder: Path, used: set[Path]) -> Iterator[Path]:
    """The files that are not among `used`, and the folders that hold none of those."""
    entered = {parent for holder in {file.parent for file in used} for parent in (holder, *holder.parents)}
    pending = [folder]
    while pending:
        for path in visible(pending.pop(0)):
            if path in entered:
                pending.append(path)
            elif path not in used and not is_note(path):
                yield path


def has_own_clients(path: Path) -> bool:
    try:
        return discover(path).format in BY_CLIENT
    except (DataError, OSError, ValueError):
        return False


def discover(path: Path, are_clients: bool = False) -> Found:
    """Return the data at a path. `are_clients` means that each file is a client's."""
    if not path.is_dir():
        role = roles_of([_name_of(path, path.parent)], are_clients=False)[0]
        return Found(format_of_file(path), {path: replace(role, split="train", is_doubtful=False)})
    folder = _Folder(path, are_clients)
    found = folder.named_training_data() or folder.images() or folder.unnamed_data() or folder.data_in_subfolders()
    if found is None:
        raise DataError(
            f"data.source: {path} holds no training data: no table, no file named like train.parquet, and no "
            f"folders of images by class. raysim reads {_FORMATS}."
        )
    return found


class _Folder:
    """The ways in which a folder can hold data."""

    def __init__(self, path: Path, are_clients: bool) -> None:
        self._path = path
        self._are_clients = are_clients
        self._children = visible(path)
        self._subfolders = [child for child in self._children if child.is_dir()]
        self._split_folders = {folder: split for folder in self._subfolders if (split := split_of_folder(folder.name))}
        self._split_folders |= self._held_out_variants()
        inner = [file for folder in self._split_folders for file in visible(folder)]
        self._files = [file for file in (*self._children, *inner) if _group_of(file) and file.is_file()]
        self._groups = _by_group(self._files)
        if "arrow" in self._groups:  # Hugging Face keeps JSON notes beside these
            self._groups.pop("leaf", None)

    def _held_out_variants(self) -> dict[Path, str]:
        """Return folders such as `validation_matched/` beside `train/`, where that split has no plainer one."""
        present = set(self._split_folders.values())
        if "train" not in present:
            return {}
        prefixes = {folder: folder.name.partition("_")[0] for folder in self._subfolders}
        return {folder: split for folder, split in prefixes.items() if split in SPLITS and split not in present}

    def named_training_data(self) -> Found | None:
        """Return the one format that has a file named as training data."""
        named = {}
        for group, files in self._groups.items():
            training = [file for file, role in self._roles(files).items() if role.split == "train"]
            if training and group not in _TEXT_GROUPS.values():
                named[group] = training[0]
        if len(named) > 1 and "parquet" not in named:
            raise DataError(f"data.source: {two_formats(self._path, list(named.values()))}")
        if not named:
            return None
        return self._found(self._groups["parquet" if "parquet" in named else next(iter(named))])

    def images(self) -> Found | None:
        has_tables = any(group in TABLES for group in self._groups)
        roots = self._split_folders
        training = [folder for folder, split in roots.items() if split == "train"]
        # A class may be called train, too.
        if not (training and _image_depth(training[0])):
            roots = {self._path: "train"}
            training = [self._path]
        depth = _image_depth(training[0])
        # Beside tables, a single folder of pictures is more likely figures than a class.
        has_one_folder = len(self._subfolders) == 1 and not self._split_folders
        if not depth or (has_tables and (self._are_clients or has_one_folder)):
            return None
        outside = [] if self._path in roots else [folder for folder in self._subfolders if folder not in roots]
        classes = {folder.name for folder in visible(training[0])}
        doubts = [
            f"{folder} holds images as the splits beside it do, but its name gives no split. Move its folders into "
            f"{training[0].name}/, or move it out of {self._path}."
            for folder in outside
            if _image_depth(folder) and classes & {inner.name for inner in visible(folder)}
        ]
        files = {folder: Role(split, "") for folder, split in roots.items()}
        return Found("images" if depth == 1 else "client_images", files, doubts=tuple(doubts))

    def unnamed_data(self) -> Found | None:
        """Return the files of the likeliest format, where none is named as training data."""
        table_count = sum(len(files) for group, files in self._groups.items() if group in TABLES and group != "npz")
        for group in ("idx", "sqlite", "npz", "hdf5", "leaf"):
            files = self._groups.get(group, [])
            if files and (len(files) >= table_count or group == "idx"):
                if table_count and group == "leaf" and has_rows(files[0]):
                    table = self._tables_among(self._files)[0]
                    raise DataError(f"data.source: {two_formats(self._path, [files[0], table])}")
                return self._found(files)
        tables = self._tables_among(self._files)
        if self._are_clients and len(tables) == 1:  # it may only describe the sites, whose folders are beside it
            return self.data_in_subfolders() or self._found(tables)
        return self._found(tables) if tables else None

    def data_in_subfolders(self) -> Found | None:
        """Return the tables of the least deep subfolders that have any, as in `north/data.csv`."""
        by_depth = defaultdict(list)
        for file in self._nested_files():
            folders = file.relative_to(self._path).parts[:-1]
            by_depth[sum(not split_of_folder(folder) for folder in folders)].append(file)
        for depth in sorted(by_depth):
            if tables := self._tables_among(by_depth[depth]):
                return self._found(tables)
        return None

    def _tables_among(self, files: list[Path]) -> list[Path]:
        groups = _by_group(files)
        tables = [groups[group] for group in TABLES if group in groups and group != "npz"]
        if len(tables) > 1:
            raise DataError(f"data.source: {two_formats(self._path, [of_format[0] for of_format in tables])}")
        return next(iter(tables), None) or groups.get("npz") or groups.get("data") or groups.get("text") or []

    def _nested_files(self) -> list[Path]:
        nested = [file for folder in self._subfolders for file in _files_below(folder, _DEEPEST_FOLDER)]
        return sorted(set(nested) - set(self._files))

    def _roles(self, files: list[Path]) -> dict[Path, Role]:
        names = [_name_of(file, self._path) for file in files]
        return dict(zip(files, roles_of(names, self._are_clients), strict=True))

    def _found(self, candidates: list[Path]) -> Found:
        kind = format_of_file(candidates[0])
        candidates = _without_saved_workbooks(candidates)
        roles = self._roles(candidates)
        training = [role for role in roles.values() if role.split == "train"]
        files = {file: _with_a_split(role) for file, role in roles.items() if role.split or not training}
        if kind in TABLES:
            files = _without_other_versions(files, self._are_clients)
        if kind == "csv" and not self._are_clients:
            files = _of_one_kind_a_split(files)
        doubts = [_split_or_site(file, role) for file, role in files.items() if role.is_doubtful]
        if len({role.split for role in files.values()}) == 1:
            files = {file: replace(role, split="train") for file, role in files.items()}
        is_declared = not self._are_clients and any(role.is_split_alone for role in training)
        if kind not in TABLES:
            unnamed = [] if is_declared else [file for file in candidates if file not in files]
            doubts += [unplaced_file(file) for file in unnamed]
            return Found(kind, files, doubts=tuple(doubts))
        # Beside train.csv, a subfolder such as raw/ is no part of the data.
        nested = [] if is_declared and candidates[0] in self._files else self._nested_files()
        others = [file for file in _without_saved_workbooks([*self._files, *nested]) if file not in files]
        all_roles = self._roles([*files, *others])
        doubts += self._unread_tables(list(files), may_be_sites=not is_declared)
        may_join_others = self._are_clients or not training
        other_roles = {file: _with_a_split(all_roles[file]) for file in others}
        return Found(kind, files, other_roles, may_join_others, tuple(doubts))

    def _unread_tables(self, files: list[Path], may_be_sites: bool) -> list[str]:
        """Name the sites' or splits' tables in other programs' formats that are not there in a readable one as well."""
        is_among_sites = may_be_sites and (len(files) > 1 or self._are_clients)
        names = {plain_name(file).casefold() for file in files}
        return [
            f"{child} may be a {'site' if is_among_sites else 'split'}'s table, but raysim does not read "
            f"{child.suffix} files. Save it like {files[0].name}, or move it out of the folder."
            for child in self._children
            if child.suffix.lower() in _UNREAD_TABLES
            and child.stem.casefold() not in names
            and (is_among_sites or split_of_folder(child.stem))
        ]


def _with_a_split(role: Role) -> Role:
    return replace(role, split=role.split or "train")


def _without_saved_workbooks(files: list[Path]) -> list[Path]:
    """Drop `north.xlsx` beside `north.csv`, which was saved from it."""
    saved = {(file.parent, plain_name(file).casefold()) for file in files if not is_workbook(file) and format_of(file)}
    return [file for file in files if not (is_workbook(file) and (file.parent, file.stem.casefold()) in saved)]


def _of_one_kind_a_split(files: dict[Path, Role]) -> dict[Path, Role]:
    """Keep each split's workbooks or its text files, whichever are more. The others may be copies or codebooks."""
    counts = Counter((role.split, is_workbook(file)) for file, role in files.items())
    return {
        file: role
        for file, role in files.items()
        if is_workbook(file) == (counts[role.split, True] > counts[role.split, False])
    }


def _without_other_versions(files: dict[Path, Role], are_clients: bool) -> dict[Path, Role]:
    """Drop what may only repeat another file: `train.csv.gz` beside `train.csv`, and `train_1k` beside `train`."""
    whole = {
        role.split
        for file, role in files.items()
        if role.is_split_alone and not are_clients and split_of_folder(plain_name(file))
    }
    return {
        file: role
        for file, role in files.items()
        if (role.is_split_alone or role.split not in whole)
        and not (file.suffix.lower() in COMPRESSED and file.with_suffix("") in files)
    }


def is_published_split(path: Path) -> bool:
    """Whether it is a shard such as `unsupervised-00000-of-00001.parquet`, of a split that has a name of its own."""
    _, _, number = plain_name(path).partition("-")
    return "-of-" in number and bool(SHARD_NUMBER.fullmatch(number))


def _split_or_site(file: Path, role: Role) -> str:
    return (
        f"{file} could be the {role.split} split, or training data with such a name. Move it into a subfolder named "
        f"{role.split}, or take that word out of its name."
    )


def unplaced_file(file: Path) -> str:
    return (
        f"{file} looks like more of the data, but its name would leave it out. To use it, put it with the other files "
        "of its split into a subfolder named train, validation or test. Otherwise move it out of the folder."
    )


def two_formats(path: Path, examples: list[Path]) -> str:
    names = " and ".join(file.name for file in examples)
    return f"{path} holds both {names}. Keep one format in the folder, or name a file."


def _group_of(path: Path) -> str | None:
    """Return its format, or the kind of text that it is, or None for a file that cannot be data."""
    if path.name.lower() in _LITTER:
        return None
    return format_of(path) or _TEXT_GROUPS.get(_suffix(path))


def _by_group(files: list[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        if not is_note(file):
            groups[str(_group_of(file))].append(file)
    # Beside tables of another format, a workbook is more likely a codebook. Its content is looked at later.
    if any(group in TABLES and group != "csv" for group in groups):
        groups["csv"] = [file for file in groups["csv"] if not is_workbook(file)]
    return {group: of_group for group, of_group in groups.items() if of_group}


def _files_below(folder: Path, depth: int) -> Iterator[Path]:
    """Yield the files that could be data, but none of raysim's own results."""
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if _is_visible(entry.name)]
    if any(entry.name in _RESULTS for entry in entries):
        return
    for entry in entries:
        if entry.is_dir():
            if depth > 1:
                yield from _files_below(Path(entry.path), depth - 1)
        elif not entry.name.lower().endswith(IMAGE_SUFFIXES) and _group_of(Path(entry.path)):
            yield Path(entry.path)


def _name_of(file: Path, root: Path) -> Name:
    has_split_as_suffix = _suffix(file) in (".train", ".test")
    name = _unpacked_name(file).name if has_split_as_suffix else plain_name(file)
    return (*file.relative_to(root).parts[:-1], name)


def _unpacked_name(path: PurePath) -> PurePath:
    return PurePath(path.stem if path.suffix.lower() in COMPRESSED else path.name)


def _suffix(path: PurePath) -> str:
    return _unpacked_name(path).suffix.lower()


def is_note(path: Path) -> bool:
    """Whether its name is that of a README or the like. Tables such as `license_bureau.csv` are none."""
    name = path.name.lower()
    if format_of(path) in TABLES:
        return plain_name(path).lower() in _NOTES
    return name.startswith(_NOTES) or name in _LITTER


def _is_visible(name: str) -> bool:
    """Excel keeps a lock file, such as ~$north.xlsx, beside a workbook that is open."""
    return not name.startswith((".", "__MACOSX", "~$"))


def visible(folder: Path) -> list[Path]:
    """In order, without what operating systems and archivers leave behind."""
    return sorted(folder / name for name in os.listdir(folder) if _is_visible(name))  # noqa: PTH208


def images_in(folder: Path) -> Iterator[Path]:
    return (path for path in visible(folder) if path.suffix.lower() in IMAGE_SUFFIXES)


def _image_depth(root: Path) -> int:
    """1 for CLASS/image, 2 for CLIENT/CLASS/image, and 0 for neither."""
    for child in filter(Path.is_dir, visible(root)):
        if any(images_in(child)):
            return 1
        if any(any(images_in(inner)) for inner in visible(child) if inner.is_dir()):
            return 2
    return 0
