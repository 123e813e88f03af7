"""What the recipes of all trackers share: their data, and how they are scored."""

import copy

from edgekit.backends.functions import FunctionBackend
from edgekit.errors import EdgekitError
from edgekit.evaluation.one_pass import evaluate_tracker
from edgekit.export.family import Network
from edgekit.export.training.clips import Clips
from edgekit.export.training.recipe import Job, Recipe
from edgekit.export.training.tracking_data import find_tracking_data, split_validation
from edgekit.export.training.validation import create_validation_tracks
from edgekit.sot.tracker import Tracker


class TrackerRecipe(Recipe):
    metric = "success_auc"
    validation_frames = 300
    max_real_fraction = 0.7

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        source_data = find_tracking_data(job.data, job.guess_boxes)
        if job.validation:
            training = source_data
            validation_set = find_tracking_data(job.validation, job.guess_boxes)
        else:
            training, validation_set = split_validation(source_data)
        self.trained = job.network
        self.files = training.files
        directories = {directory.resolve() for directory in {path.parent for path in self.files}}
        if job.validation and (
            both := next((p for p in validation_set.files if p.parent.resolve() in directories), None)
        ):
            raise EdgekitError(
                f"{both.parent} is in both --data and --val, so the validation score would be biased.",
                "Pass other data to --val, or omit it to validate on a part of --data.",
            )
        self.clips = Clips(training, self.max_real_fraction)
        self.validation_tracks = create_validation_tracks(validation_set, self.validation_frames)
        self._validation_clips = Clips(validation_set, self.max_real_fraction)
        self.summary = f"Training on {training}; validating on {validation_set}"

    def with_validation_data(self) -> "TrackerRecipe":
        recipe = copy.copy(self)
        recipe.clips = self._validation_clips
        return recipe

    def copy_network(self) -> Network:
        return copy.deepcopy(self.job.network).cpu().eval()

    def score(self, network: Network) -> float:
        with Tracker(FunctionBackend(self.create_graph_functions(network)), self.job.settings) as tracker:
            return evaluate_tracker(tracker, self.validation_tracks)[self.metric]
