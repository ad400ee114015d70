"""Finding images, target-guide pairs and fusion scenes in directories."""

import errno
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from keras_mmunfold.errors import InputError
from keras_mmunfold.io.formats import is_fused
from keras_mmunfold.io.identification import COMPANION_SUFFIXES, IMAGE_SUFFIXES


class PairPaths(NamedTuple):
    """The files of one target-guide pair.

    Attributes:
        name: The scene name, followed by "/" and the target's stem if the scene has several.
        target: The target file.
        guide: The guide file.
        scene: The scene name, which the pairs of a multi-band scene share.
    """

    name: str
    target: Path
    guide: Path
    scene: str


class ScenePaths(NamedTuple):
    """The files of one fusion scene.

    Attributes:
        name: The name of the scene's directory.
        frames: At least two frames, in natural order.
        reference: The ground truth, or None.
    """

    name: str
    frames: list[Path]
    reference: Path | None


def normalize_filename(name: str | Path) -> str:
    """Return a key that is equal for names that a file system may treat as equal.

    Args:
        name: A file name or a path.

    Returns:
        The name in lowercase and in Unicode normalization form NFC.
    """
    return unicodedata.normalize("NFC", str(name)).lower()


def _remove_companion_files(paths: list[Path]) -> list[Path]:
    """Remove a RAW file that has a JPEG of the same name, and a header that has a data file."""
    primary_paths = [path for path in paths if path.suffix.lower() not in COMPANION_SUFFIXES]
    primary_names = {
        normalize_filename(name) for path in primary_paths for name in (path, path.with_suffix(""))
    }
    return primary_paths + [
        path
        for path in set(paths) - set(primary_paths)
        if normalize_filename(path.with_suffix("")) not in primary_names
    ]


def _get_natural_sort_key(path: Path) -> tuple[str, Path]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), normalize_filename(path)), path


def _glob_images(directory: Path, pattern: str = "*") -> list[Path]:
    """List image files in natural order, excluding hidden files and hidden directories."""
    if not directory.is_dir():
        raise FileNotFoundError(errno.ENOENT, "no such directory", str(directory))
    paths = [
        path
        for path in directory.glob(pattern)
        if path.suffix.lower() in IMAGE_SUFFIXES
        and path.is_file()
        and not any(
            part.startswith((".", "__MACOSX")) for part in path.relative_to(directory).parts
        )
    ]
    return sorted(_remove_companion_files(paths), key=_get_natural_sort_key)


def list_images(directory: Path) -> list[Path]:
    """List the image files of a directory, excluding hidden files and companion files.

    Args:
        directory: The directory. Its subdirectories are not searched.

    Returns:
        The paths in natural order: "2.png" precedes "10.png".

    Raises:
        InputError: If there are no images.
    """
    if not (paths := _glob_images(directory)):
        raise InputError(f"{directory} contains no images")
    return paths


def list_frames(directory: Path) -> list[Path]:
    """List the frames of one stack.

    Args:
        directory: The directory of the stack.

    Returns:
        Its images in natural order. Outputs of `fuse` are excluded, unless there are no others.
    """
    paths = list_images(directory)
    return [path for path in paths if not is_fused(path)] or paths


def list_stacks(directory: Path) -> dict[str, list[Path]]:
    """List the frames of every stack, excluding outputs of `fuse`.

    Args:
        directory: A directory with one subdirectory per stack.

    Returns:
        The frames in natural order, keyed by the name of each subdirectory that has any.
    """
    stacks = defaultdict(list)
    for path in _glob_images(directory, "*/*"):
        with suppress(InputError):  # A corrupt frame must fail only its own stack, later.
            if is_fused(path):
                continue
        stacks[path.parent.name].append(path)
    return dict(stacks)


def group_by_name(directory: Path, pattern: str = "*") -> dict[str, list[Path]]:
    """Group images by the text that the first `*` of `pattern` matches.

    Args:
        directory: The root of the search.
        pattern: A path relative to `directory`, in which `*` matches any text except "/". Letter
            case and the extension are ignored.

    Returns:
        The files of each group. A key has the letter case of its group's first file.

    Raises:
        InputError: If `pattern` contains no `*`.
    """
    if "*" not in pattern:
        raise InputError(f"pattern {pattern!r} must contain a * that matches the pair's name")
    if Path(pattern).suffix.lower() in (*IMAGE_SUFFIXES, ".*"):
        pattern = pattern.rpartition(".")[0]
    regex = "([^/]*)".join(map(re.escape, unicodedata.normalize("NFC", pattern).split("*")))
    group_names: dict[str, str] = {}
    groups = defaultdict(list)
    for path in _glob_images(directory, "/".join("*" * (pattern.count("/") + 1))):
        stem = unicodedata.normalize("NFC", path.relative_to(directory).with_suffix("").as_posix())
        if match := re.fullmatch(regex, stem, re.IGNORECASE):
            groups[group_names.setdefault(normalize_filename(match[1]), match[1])].append(path)
    return dict(groups)


def get_single_match(matches: list[Path], role: str, query_path: Path) -> Path:
    """Return the only file that matches a name.

    Args:
        matches: The files with that name.
        role: "target" or "guide", for error messages.
        query_path: The path that needs a match, for error messages.

    Returns:
        The only element of `matches`.

    Raises:
        InputError: If `matches` is empty or has several elements.
    """
    if not matches:
        raise InputError(f"{query_path} has no {role} of the same name")
    if len(matches) > 1:
        raise InputError(f"{matches[0]} and {matches[1]} have the same name; keep one {role}")
    return matches[0]


def match_targets_to_guides(
    target_directory: Path, target_pattern: str, guide_directory: Path, guide_pattern: str
) -> Iterator[tuple[str, list[Path], list[Path]]]:
    """Match targets and guides by name; see `group_by_name`.

    A file that matches two different patterns is a guide only. With equal patterns, an image can
    be its own guide.

    Args:
        target_directory: The root of `target_pattern`.
        target_pattern: The file name pattern of the targets.
        guide_directory: The root of `guide_pattern`.
        guide_pattern: The file name pattern of the guides.

    Yields:
        A scene's name, its targets (at least one) and its guides (possibly none).
    """
    guides_by_name = {
        normalize_filename(name): paths
        for name, paths in group_by_name(guide_directory, guide_pattern).items()
    }
    for name, targets in group_by_name(target_directory, target_pattern).items():
        guides = guides_by_name.get(normalize_filename(name), [])
        if target_pattern != guide_pattern:
            targets = [path for path in targets if path not in guides]
        if targets:
            yield name, targets, guides


def find_pairs(
    directory: Path, target_pattern: str | None = None, guide_pattern: str | None = None
) -> list[PairPaths]:
    """Find the target-guide pairs of a dataset.

    Args:
        directory: The root of the dataset.
        target_pattern: A pattern such as `*_nir`; by default `target/*`. With a second `*`, as in
            `*/*_ms_*`, it may match several bands of one scene, each of which forms a pair.
        guide_pattern: A pattern such as `*_rgb`; by default `guide/*`.

    Returns:
        The pairs, in the natural order of their targets.

    Raises:
        InputError: If there are no pairs, a target has no guide, or a name is ambiguous.
    """
    target_pattern, guide_pattern = target_pattern or "target/*", guide_pattern or "guide/*"
    pairs = []
    for scene, targets, guides in match_targets_to_guides(
        directory, target_pattern, directory, guide_pattern
    ):
        if target_pattern.count("*") == 1:
            get_single_match(targets, "target", directory)
        for target in targets:
            name = scene if len(targets) == 1 else f"{scene}/{target.stem}"
            pairs.append(PairPaths(name, target, get_single_match(guides, "guide", target), scene))
    if not pairs:
        raise InputError(
            f"{directory} has no pairs that match {target_pattern} and {guide_pattern}; "
            "for another layout, pass --target-pattern and --guide-pattern"
        )
    return pairs


def find_scenes(directory: Path) -> list[ScenePaths]:
    """Find the fusion scenes of a dataset.

    Args:
        directory: A directory with one subdirectory of frames per scene. An image with the stem
            `reference` is the scene's ground truth.

    Returns:
        The scenes, in natural order.

    Raises:
        InputError: If there are no scenes, or a scene has fewer than two frames.
    """
    scenes, paths_by_scene = [], defaultdict(list)
    for path in _glob_images(directory, "*/*"):
        paths_by_scene[path.parent.name].append(path)
    for name, paths in paths_by_scene.items():
        reference = next((path for path in paths if path.stem.lower() == "reference"), None)
        frames = [path for path in paths if path != reference]
        if len(frames) < 2:
            raise InputError(f"{paths[0].parent} needs at least two frames, but has {len(frames)}")
        scenes.append(ScenePaths(name, frames, reference))
    if not scenes:
        raise InputError(f"{directory} has no scenes; expected subdirectories of frames")
    return scenes
