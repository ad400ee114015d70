"""Alignment of focus stacks and exposure brackets."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import data

from keras_mmunfold.estimation.alignment import (
    AlignmentTree,
    FrameAlignmentError,
    _Plane,
    _repair_cycle,
    compute_max_displacement,
    make_point_grid,
    warp_inverse,
)
from keras_mmunfold.image.grid import transform_points
from keras_mmunfold.image.resampling import blur_image, compute_luminance
from keras_mmunfold.io.formats import read_image

SCENE = compute_luminance(data.astronaut())[..., 0]
WINDOW = np.s_[96:416, 64:448]
SIZE = SCENE[WINDOW].shape
ALL_MODELS = ("similarity", "homography")


def defocus_scene(sigma):
    return 255 * blur_image((SCENE / np.float32(255)) ** 2.2, sigma) ** (1 / 2.2)


def sample_transform(rng, zoom=1.0, max_shift=12, max_degrees=2, perspective=0.0):
    affine = cv2.getRotationMatrix2D((192, 160), rng.uniform(-max_degrees, max_degrees), zoom)
    affine[:, 2] += rng.uniform(-max_shift, max_shift, 2)
    return np.vstack([affine, [*rng.choice([-perspective, perspective], 2), 1]])


def render_frame(scene, transform, rng, noise_sigma=1.5):
    """Return a noisy uint8 frame in which `WINDOW` of the scene is warped by `transform`."""
    to_scene = np.array([[1, 0, 64], [0, 1, 96], [0, 0, 1.0]]) @ np.linalg.inv(transform)
    frame = warp_inverse(np.float32(scene), to_scene)[: SIZE[0], : SIZE[1]]
    return np.uint8(np.clip(frame + rng.normal(0.5, noise_sigma, SIZE), 0, 255))


def compute_max_error(tree, expected_transforms):
    """Return the largest alignment error in pixels, over the central 80% of every frame."""
    points = make_point_grid(SIZE, 5) * 0.8 + 0.1 * np.array(SIZE[::-1])
    from_root = np.linalg.inv(expected_transforms[tree.root_index])
    errors = [
        transform_points(points, actual) - transform_points(points, expected @ from_root)
        for actual, expected in zip(tree.transforms, expected_transforms, strict=True)
    ]
    return np.linalg.norm(errors, axis=-1).max()


@settings(max_examples=6)
@given(st.integers(0, 999))
def test_handheld_stack_with_focus_breathing_is_aligned_and_ordered(seed):
    rng = np.random.default_rng(seed)
    depth = np.linspace(0, 6, 512)[:, None]
    defocused = np.stack([defocus_scene(1.2 * level) for level in range(7)])
    transforms, frames = [], []
    for focus in (order := rng.permutation(7)):
        levels = np.broadcast_to(np.abs(depth - focus).round().astype(int), SCENE.shape)
        scene = np.take_along_axis(defocused, levels[None], 0)[0]
        transforms.append(sample_transform(rng, 1.2 ** (focus / 6)))
        frames.append(render_frame(scene, transforms[-1], rng))
    tree = AlignmentTree(frames, ["similarity"])
    assert compute_max_error(tree, transforms) < 0.8
    assert order[tree.sort_frames()].tolist() in ([*range(7)], [*range(7)][::-1])


@pytest.mark.parametrize("zoom", [0.8, 1.2])
def test_two_frames_are_aligned_across_20_percent_zoom(zoom):
    rng = np.random.default_rng(0)
    transforms = [np.eye(3), sample_transform(rng, zoom, max_shift=40, max_degrees=8)]
    frames = [
        render_frame(SCENE, transforms[0], rng),
        render_frame(defocus_scene(4), transforms[1], rng),
    ]
    assert compute_max_error(AlignmentTree(frames, ["similarity"]), transforms) < 0.6


@settings(max_examples=6)
@given(st.integers(0, 999), st.sampled_from([0, 1e-4]))
def test_handheld_bracket_is_aligned_across_four_stops(seed, perspective):
    rng = np.random.default_rng(seed)
    transforms = [sample_transform(rng, perspective=perspective) for _ in range(3)]
    frames = [
        render_frame(np.minimum(SCENE * 2 ** (stops / 2.2), 255), transform, rng)
        for stops, transform in zip((-4, 0, 4), transforms, strict=True)
    ]
    tree = AlignmentTree(frames, ALL_MODELS)
    assert compute_max_error(tree, transforms) < 0.5
    assert perspective or not any(transform[2, :2].any() for transform in tree.transforms)


def test_moving_object_is_not_estimated_as_camera_motion():
    rng = np.random.default_rng(0)
    frames = [render_frame(SCENE, np.eye(3), rng) for _ in range(3)]
    for index, frame in enumerate(frames):
        frame[60:, 90 + 7 * index :][:, :110] = data.camera()[100:360, 150:260]
    tree = AlignmentTree(frames, ALL_MODELS)
    assert max(compute_max_displacement(transform, SIZE) for transform in tree.transforms) < 0.3


@pytest.mark.parametrize("unrelated", [data.camera()[WINDOW], SCENE[WINDOW][::-1, ::-1].copy()])
def test_unrelated_frame_raises_alignment_error_with_its_index(unrelated):
    frames = [SCENE[WINDOW], blur_image(SCENE, 2)[WINDOW], unrelated, blur_image(SCENE, 4)[WINDOW]]
    with pytest.raises(FrameAlignmentError) as error:
        AlignmentTree(frames, ["similarity"])
    assert error.value.args[0] == 2


@pytest.mark.parametrize("gray_level", [0, 3, 255])
def test_constant_frame_does_not_affect_alignment_of_other_frames(gray_level):
    rng = np.random.default_rng(0)
    transforms = [sample_transform(rng), sample_transform(rng)]
    frames = [render_frame(SCENE, transform, rng) for transform in transforms]
    frames.append(render_frame(np.full_like(SCENE, gray_level), np.eye(3), rng, noise_sigma=1))
    tree = AlignmentTree(frames, ALL_MODELS)
    relative_transform = tree.transforms[1] @ np.linalg.inv(tree.transforms[0])
    residual = relative_transform @ transforms[0] @ np.linalg.inv(transforms[1])
    assert compute_max_displacement(residual, SIZE) < 0.3


def test_real_stack_with_focus_breathing_has_monotonic_zoom(real_data):
    paths = sorted((real_data / "focus/breathing").glob("*.jpg"))
    order = np.random.default_rng(0).permutation(len(paths))
    planes = [compute_luminance(read_image(paths[k]).pixels)[::2, ::2, 0] for k in order]
    tree = AlignmentTree(planes, ["similarity"])
    zooms = np.array([np.hypot(*transform[0, :2]) for transform in tree.transforms])
    log_zoom_steps = np.diff(np.log(zooms[np.argsort(order)]))
    assert np.all((log_zoom_steps > 0.004) & (log_zoom_steps < 0.03))


def test_defocus_of_bright_objects_is_not_estimated_as_camera_motion():
    def render_ellipses(focus):
        luminance = np.full((384, 384), 0.004)
        for depth, x in ((1, 80), (3, 190), (5, 300)):
            layer = cv2.ellipse(np.zeros_like(luminance), ((x, x / 2 + 90), (40, 120), 10), 0.7, -1)
            psf = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (6 * abs(depth - focus) + 1,) * 2)
            luminance += cv2.filter2D(layer, -1, psf / psf.sum())
        return np.uint8(255 * luminance.clip(0, 1) ** (1 / 2.2))

    tree = AlignmentTree([render_ellipses(focus) for focus in range(7)], ["similarity"])
    assert max(compute_max_displacement(transform, tree.size) for transform in tree.transforms) < 1


@pytest.mark.parametrize("task", ["focus", "exposure"])
@settings(max_examples=8)
@given(st.integers(0, 999))
def test_planted_transforms_are_recovered_despite_nodata(task, seed):
    rng = np.random.default_rng(seed)
    if task == "focus":
        scenes, models = [defocus_scene(sigma) for sigma in (0.5, 1.5, 2.5)], ["similarity"]
    else:
        scenes, models = [np.minimum(SCENE * gain, 255) for gain in (0.5, 1.0, 2.0)], ALL_MODELS
    transforms = [sample_transform(rng, rng.uniform(0.97, 1.03), max_shift=6) for _ in scenes]
    frames = [render_frame(*pair, rng) for pair in zip(scenes, transforms, strict=True)]
    # The shared region and its outline are static, and so contradict the planted transforms.
    shared_mask = np.roll(np.indices(SIZE)[1] < 200, rng.integers(SIZE[1]), axis=1)
    masks = [shared_mask | (rng.random(SIZE) < 0.1) for _ in frames]
    for frame in frames:
        frame[shared_mask] = data.gravel()[WINDOW][shared_mask]
    assert compute_max_error(AlignmentTree(frames, models, masks), transforms) < 0.6


def test_lighting_change_does_not_prevent_alignment():
    rng = np.random.default_rng(0)
    transforms = [np.eye(3), np.array([[1, 0, 0], [0, 1, 9], [0, 0, 1.0]])]
    lighting = np.linspace(0.8, 1.1, 512)[:, None]
    frames = [
        render_frame(SCENE, transforms[0], rng),
        render_frame(defocus_scene(1.5) * lighting, transforms[1], rng),
    ]
    assert compute_max_error(AlignmentTree(frames, ["similarity"]), transforms) < 0.3


def test_subpixel_motion_accumulates_along_a_long_stack():
    rng = np.random.default_rng(0)
    transforms = [sample_transform(rng, 1.001**index, 0, 0) for index in range(20)]
    frames = [
        render_frame(defocus_scene(0.5 + 0.1 * index), transform, rng)
        for index, transform in enumerate(transforms)
    ]
    assert compute_max_error(AlignmentTree(frames, ["similarity"]), transforms) < 0.5


@pytest.mark.parametrize("broken_index", [0, 1, None])
def test_cycle_check_repairs_only_the_broken_link(broken_index):
    rng = np.random.default_rng(0)
    expected = [sample_transform(rng), sample_transform(rng)]
    planes = [
        _Plane(render_frame(SCENE, transform, rng), None).reduce(2**15)
        for transform in (np.eye(3), *expected)
    ]
    links = list(expected)
    if broken_index is not None:
        links[broken_index] = sample_transform(rng, 1.1, max_shift=40)
    repaired = _repair_cycle(planes, links, SIZE, "similarity")
    for index, transform in enumerate(repaired):
        residual = np.linalg.solve(expected[index], transform)
        assert compute_max_displacement(residual, SIZE) < (0.5 if index == broken_index else 1e-9)


@pytest.mark.parametrize("broken_index", range(4))
def test_stack_is_aligned_despite_one_wrong_link(broken_index, monkeypatch):
    rng = np.random.default_rng(0)
    transforms = [sample_transform(rng) for _ in range(5)]
    frames = [render_frame(defocus_scene(0.5 + k / 2), x, rng) for k, x in enumerate(transforms)]
    repair_links = AlignmentTree._repair_links

    def break_and_repair_links(tree, links, *args):
        child, (parent, transform) = list(links.items())[broken_index]
        links[child] = parent, np.array([[1, 0, 45], [0, 1, -30], [0, 0, 1]]) @ transform
        repair_links(tree, links, *args)

    monkeypatch.setattr(AlignmentTree, "_repair_links", break_and_repair_links)
    assert compute_max_error(AlignmentTree(frames, ["similarity"]), transforms) < 0.5


def test_real_tripod_frames_far_apart_in_exposure_do_not_move(real_data):
    paths = sorted((real_data / "exposure/long/lamp").glob("*.jpg"))
    planes = [compute_luminance(read_image(paths[index]).pixels)[..., 0] for index in (1, 9)]
    planes = [cv2.resize(x, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC) for x in planes]
    np.testing.assert_array_equal(AlignmentTree(planes, ALL_MODELS).transforms, [np.eye(3)] * 2)


@pytest.mark.parametrize("size", [(32, 32), (33, 70), (40, 4000), (4000, 40)])
def test_small_or_narrow_frames_in_register_do_not_move(size):
    plane = np.tile(data.gravel(), (8, 8))[: size[0], : size[1]].copy()
    tree = AlignmentTree([blur_image(plane, sigma) for sigma in (0.5, 1, 2)], ALL_MODELS)
    assert max(compute_max_displacement(transform, size) for transform in tree.transforms) < 0.1
