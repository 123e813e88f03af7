"""A vectorised constant-velocity Kalman filter for boxes.

Time is in seconds, and noise is in box lengths, where the length is a box's longer side. So one set of constants
fits any frame rate and image size. Centre x, centre y, width and height are filtered independently, so each
covariance has three values and no matrix is inverted.

States are [N, 5, 4]: the value, velocity, value variance, covariance and velocity variance of those four.
"""

from collections.abc import Iterator

import numpy as np

from edgekit.arrays import Array
from edgekit.camera_motion import compute_zoom
from edgekit.geometry import iterate_overlapping_pairs
from edgekit.mot.assignment import SparseCosts

# A state that is older than this does not predict an object's position.
HORIZON_SECONDS = 3.0

# Standard deviations in box lengths. In each table, row 1 is for people and row 0 for other classes, such as
# vehicles, animals and balls, which accelerate much faster. Process noise is that of one second.
_MEASUREMENT_STD = np.array([0.05, 0.05, 0.07, 0.08])
_INITIAL_VELOCITY_STD = np.array([[3.0, 3.0, 0.3, 0.3], [0.8, 0.3, 0.05, 0.1]])
_VALUE_NOISE_STD = np.array([[0.2, 0.2, 0.15, 0.15], [0.06, 0.06, 0.05, 0.05]])
_VELOCITY_NOISE_STD = np.array([[2.0, 2.0, 0.2, 0.2], [0.25, 0.12, 0.04, 0.1]])
# A fast object can also change its velocity fast. Except for people, this multiple of the speed is process noise.
_SPEED_NOISE_STD = 1.0
# The displacement of a fast object between its first two detections.
_FAST_DISPLACEMENT_STD = 2.0
# In pixels. A detector's error does not shrink with boxes that are shorter than this.
_MIN_BOX_LENGTH = 16.0
# Near objects shift more than the background, and one that the camera follows shifts less. So these multiples of
# the camera's shift are added as standard deviations, to the position and to the velocity per second.
_PARALLAX_POSITION_STD = 0.2
_PARALLAX_VELOCITY_STD = 0.5
# The error of a velocity from optical flow, and the squared Mahalanobis distance above which it is rejected.
_FLOW_VELOCITY_STD = 0.15
_FLOW_GATE = 16.0
# Caps the cost of a state's uncertainty. Without it, no track would match across a long detection interval.
_MAX_UNCERTAINTY_COST = 5.5
# Limits the predicted change of a size, since extrapolating it further gives boxes with no area.
_MAX_SIZE_RATIO = 1.3
# Errors follow Student's t, since a detector's box sometimes covers half of an object, or two objects.
_DEGREES_OF_FREEDOM = 4
_TAIL_EXPONENT = (_DEGREES_OF_FREEDOM + 1) / 2
_VALUE, _VELOCITY, _VALUE_VARIANCE, _COVARIANCE, _VELOCITY_VARIANCE = range(5)


def create_states(boxes: Array, is_person: Array, background_velocity: Array | float = 0.0) -> Array:
    """Return the initial states of `boxes`, [N, 4] as x, y, w, h.

    `background_velocity`, [N, 2] in pixels per second, adds variance, since the camera may be following an object.
    """
    states = np.zeros((len(boxes), 5, 4))
    states[:, _VALUE] = _to_centre_format(boxes)
    lengths = _get_box_lengths(states)
    states[:, _VALUE_VARIANCE] = (_MEASUREMENT_STD * lengths) ** 2
    states[:, _VELOCITY_VARIANCE] = (_INITIAL_VELOCITY_STD[is_person.astype(int)] * lengths) ** 2
    states[:, _VELOCITY_VARIANCE, :2] += np.square(background_velocity)
    return states


def rescale_states(states: Array, scale_x: float, scale_y: float) -> Array:
    """Return the states in a frame of the same view that is `scale_x` times as wide and `scale_y` times as high."""
    scales = np.array([scale_x, scale_y, scale_x, scale_y])
    return states * np.stack([scales, scales, scales**2, scales**2, scales**2])


def compensate_camera_motion(states: Array, transform: Array) -> Array:
    """Return the states in the next frame's pixels, given the camera's 2x3 `transform`."""
    zoom = compute_zoom(transform)
    compensated = states * np.array([zoom, zoom, zoom**2, zoom**2, zoom**2])[:, None]
    compensated[:, :2, :2] = states[:, :2, :2] @ transform[:, :2].T
    compensated[:, _VALUE, :2] += transform[:, 2]
    shift = compensated[:, _VALUE, :2] - states[:, _VALUE, :2]
    compensated[:, _VALUE_VARIANCE, :2] += (_PARALLAX_POSITION_STD * shift) ** 2
    compensated[:, _VELOCITY_VARIANCE, :2] += (_PARALLAX_VELOCITY_STD * shift) ** 2
    return compensated


def predict_states(states: Array, seconds: Array, is_person: Array) -> Array:
    """Return each state after its own entry of `seconds`, [N]. Two short predictions equal one long one."""
    value, velocity, value_variance, covariance, velocity_variance = states.transpose(1, 0, 2)
    dt = seconds[:, None]
    lengths = _get_box_lengths(states)
    table_rows = is_person.astype(int)
    velocity_noise = (_VELOCITY_NOISE_STD[table_rows] * lengths) ** 2 * dt
    if not is_person.all():
        squared_speeds = (velocity[:, :2] ** 2).sum(1, keepdims=True) * ~is_person[:, None]
        velocity_noise[:, :2] += _SPEED_NOISE_STD**2 * squared_speeds * dt
    value_noise_rate = (_VALUE_NOISE_STD[table_rows] * lengths) ** 2
    variance_rate = 2 * covariance + dt * (velocity_variance + velocity_noise / 3) + value_noise_rate
    size = value[:, 2:]
    predicted = np.empty_like(states)
    predicted[:, _VALUE] = value + velocity * dt
    predicted[:, _VALUE, 2:] = predicted[:, _VALUE, 2:].clip(size / _MAX_SIZE_RATIO, size * _MAX_SIZE_RATIO)
    predicted[:, _VELOCITY] = velocity
    predicted[:, _VALUE_VARIANCE] = value_variance + dt * variance_rate
    predicted[:, _COVARIANCE] = covariance + dt * (velocity_variance + velocity_noise / 2)
    predicted[:, _VELOCITY_VARIANCE] = velocity_variance + velocity_noise
    return predicted


def predict_fast_states(states: Array, seconds: float) -> Array:
    """Return `states`, predicted `seconds` after a first detection, with the velocity variance of a fast object."""
    variance = (_FAST_DISPLACEMENT_STD * _get_box_lengths(states)) ** 2
    fast_states = states.copy()
    fast_states[:, _VALUE_VARIANCE, :2] += variance
    fast_states[:, _COVARIANCE, :2] += variance / seconds
    fast_states[:, _VELOCITY_VARIANCE, :2] += variance / seconds**2
    return fast_states


def correct_states(states: Array, boxes: Array) -> Array:
    """Return the states corrected by their measured `boxes`, [N, 4] as x, y, w, h."""
    value, velocity, value_variance, covariance, velocity_variance = states.transpose(1, 0, 2)
    innovation_variance = value_variance + _compute_measurement_variance(states)
    innovation = _to_centre_format(boxes) - value
    value_gain = value_variance / innovation_variance
    velocity_gain = covariance / innovation_variance
    return np.stack(
        [
            value + value_gain * innovation,
            velocity + velocity_gain * innovation,
            value_variance * (1 - value_gain),
            covariance * (1 - value_gain),
            velocity_variance - velocity_gain * covariance,
        ],
        1,
    )


def correct_velocities(states: Array, shifts: Array, seconds: float) -> Array:
    """Return the states corrected by `shifts`, [N, 2]: each centre's motion in the last `seconds`, or NaN."""
    value, velocity, value_variance, covariance, velocity_variance = states[..., :2].transpose(1, 0, 2)
    innovation_variance = velocity_variance + (_FLOW_VELOCITY_STD * _get_box_lengths(states)) ** 2
    innovation = shifts / seconds - velocity
    # The gate rejects flow that follows another object. It rejects NaN too.
    is_inlier = ((innovation**2 / innovation_variance).sum(1) < _FLOW_GATE)[:, None]
    innovation = np.where(is_inlier, innovation, 0)
    value_gain = is_inlier * covariance / innovation_variance
    velocity_gain = is_inlier * velocity_variance / innovation_variance
    corrected = states.copy()
    corrected[..., :2] = np.stack(
        [
            value + value_gain * innovation,
            velocity + velocity_gain * innovation,
            value_variance - value_gain * covariance,
            covariance * (1 - velocity_gain),
            velocity_variance * (1 - velocity_gain),
        ],
        1,
    )
    return corrected


def iterate_gated_costs(
    states: Array, boxes: Array, max_cost: float, was_detected: Array
) -> Iterator[SparseCosts]:
    """Yield in chunks the negative log-likelihoods below `max_cost`, with states as rows and `boxes` as columns.

    An exact fit to a state with no variance costs 0. `was_detected`, [N], marks the states that were matched in
    the detector's previous frame, whose uncertainty cost is capped.
    """
    measurement_variance = _compute_measurement_variance(states)
    innovation_variance = states[:, _VALUE_VARIANCE] + measurement_variance
    uncertainty_costs = np.log(innovation_variance / measurement_variance).sum(1) / 2
    uncertainty_costs[was_detected] = np.minimum(uncertainty_costs[was_detected], _MAX_UNCERTAINTY_COST)
    # A gate's half-size is the distance along x or y that alone would reach max_cost.
    gate_factors = np.expm1(np.maximum(max_cost - uncertainty_costs, 0) / _TAIL_EXPONENT)
    half_sizes = np.sqrt(_DEGREES_OF_FREEDOM * innovation_variance[:, :2] * gate_factors[:, None])
    gates = np.concatenate([states[:, _VALUE, :2] - half_sizes, 2 * half_sizes], 1)
    measurements = _to_centre_format(boxes)
    for rows, columns in iterate_overlapping_pairs(gates, measurements * (1, 1, 0, 0)):
        squared_errors = (measurements[columns] - states[rows, _VALUE]) ** 2 / innovation_variance[rows]
        costs = (
            _TAIL_EXPONENT * np.log1p(squared_errors / _DEGREES_OF_FREEDOM).sum(1) + uncertainty_costs[rows]
        )
        yield SparseCosts(rows, columns, costs)[costs < max_cost]


def get_boxes(states: Array) -> Array:
    """Return [N, 4] as x, y, w, h."""
    value = states[:, _VALUE]
    return np.concatenate([value[:, :2] - value[:, 2:] / 2, value[:, 2:]], 1)


def get_velocities(states: Array) -> Array:
    """Return the centres' velocities relative to the background, [N, 2], in pixels per second."""
    return states[:, _VELOCITY, :2]


def _to_centre_format(boxes: Array) -> Array:
    return np.concatenate([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]], 1)


def _get_box_lengths(states: Array) -> Array:
    return np.maximum(np.maximum(states[:, _VALUE, 2:3], states[:, _VALUE, 3:]), _MIN_BOX_LENGTH)


def _compute_measurement_variance(states: Array) -> Array:
    return (_MEASUREMENT_STD * _get_box_lengths(states)) ** 2
