"""Training OSNet for person re-identification."""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.arrays import Array
from edgekit.backends.functions import FunctionBackend
from edgekit.errors import EdgekitError
from edgekit.evaluation.market import ReidLabels, embed_files, rank_queries
from edgekit.export.family import Network
from edgekit.export.folding import normalise_pixels
from edgekit.export.training.augmentation import adjust_lighting
from edgekit.export.training.identities import (
    Person,
    find_people,
    find_training_directory,
    select_evenly,
    split_validation,
)
from edgekit.export.training.norm_search import NormSearch, select_chosen_blocks
from edgekit.export.training.recipe import Job, Recipe
from edgekit.media.frames import find_images, read_image
from edgekit.reid.embedder import EMBEDDING_SIZE, Embedder, resize_crop_into

_IMAGES_PER_IDENTITY, _MAX_VALIDATION_IMAGES = 4, 20
_INVERSE_TEMPERATURE = 15
# The key of an independent random stream.
_GUMBEL_NOISE = 1


class OSNetRecipe(Recipe):
    metric = "map"
    default_batch = 32
    extra_options = ("--search-norm",)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        people = find_people(job.data, training=True)
        if job.validation:
            self._people = people
            validation_set = select_evenly(find_people(job.validation, training=False))
        else:
            self._people, validation_set = split_validation(people)
        self._validation_set = [select_evenly(person, _MAX_VALIDATION_IMAGES) for person in validation_set]
        if min(sum(len(person) > 1 for person in part) for part in (self._people, validation_set)) < 2:
            raise EdgekitError(
                f"{len(self._people)} people to train on and {len(validation_set)} to validate on are too few.",
                "Each part needs two people with two images or more, and dozens to be of use.",
            )
        self.files = [image.path for person in self._people for image in person]
        if both := set(self.files) & {image.path for person in validation_set for image in person}:
            raise EdgekitError(
                f"{min(both)} is in both --data and --val, so the validation score would be biased.",
                "Give --val other people, or leave it out to validate on a part of --data.",
            )
        self.summary = (
            f"Training on {len(self._people)} people ({len(self.files)} images); "
            f"validating on {len(validation_set)}"
        )
        for root in (root for root in job.data if not (find_training_directory(root) or find_images(root))):
            self.summary += f". {root.name} has only a test split, so `eval` on it will be biased"

        # A classifier of zeros sends no gradient to the trained features in the first steps.
        self._classifier = nn.Linear(EMBEDDING_SIZE, len(self._people), bias=False, device=job.device)
        nn.init.zeros_(self._classifier.weight)
        self.network = job.network.to(memory_format=torch.channels_last)
        self.trained = nn.ModuleList([self.network, self._classifier])
        if job.search_norm:
            self._search = NormSearch(self.network)
            self.has_unused_parameters = True
            self.trained = nn.ModuleList([self.trained, self._search.norms, self._search.logits])
            self.trained.to(job.device).eval()
            with torch.no_grad():
                # The first pass sets the new outer normalisations, alike in every process.
                self.network(self._sample_batch(np.random.default_rng(job.seed))[0])

    def create_optimisers(self) -> list[torch.optim.Optimizer]:
        groups = [
            {"params": self.network.parameters(), "lr": 6e-3 if self.job.untrained else 5e-4},
            {"params": self._classifier.parameters(), "lr": 1e-2},
        ]
        if self.job.search_norm:
            groups.append({"params": self._search.norms.parameters(), "lr": 2e-3, "weight_decay": 0})
            groups.append({"params": self._search.logits.parameters(), "lr": 0.1, "weight_decay": 0})
        return [torch.optim.AdamW(groups, weight_decay=0.05, fused=True)]

    def compute_loss(self, step: int, done: float) -> Tensor:
        if self.job.search_norm:
            self._search.sample(done, self.job.create_generator(_GUMBEL_NOISE, step))
        crops, identities = self._sample_batch(self.job.create_generator(step))
        with self.create_autocast():
            vectors = self.network(crops).float()
        identity_loss = functional.cross_entropy(self._classifier(vectors), identities, label_smoothing=0.1)
        # A supervised contrastive loss, on the cosine similarity that `eval` ranks with.
        unit = functional.normalize(vectors)
        itself = torch.eye(len(vectors))
        matches = functional.normalize((identities[:, None] == identities).float() - itself, 1)
        logits = _INVERSE_TEMPERATURE * unit @ unit.T - 1e3 * itself
        return identity_loss + functional.cross_entropy(logits, matches)

    def _sample_batch(self, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        count = math.ceil(self.job.batch / _IMAGES_PER_IDENTITY)
        chosen = np.resize(random.permutation(len(self._people))[: max(count, 2)], self.job.batch)
        crops = [self._sample_augmented_crop(self._people[identity], random) for identity in chosen]
        return normalise_pixels(self.to_nchw(crops), self.job.pixels), self.to_tensor(chosen).long()

    def _sample_augmented_crop(self, person: Person, random: np.random.Generator) -> Array:
        image = read_image(person[random.integers(len(person))].path)
        height, width = image.shape[:2]
        top, bottom, left, right = (random.uniform(0, 0.06, 4) * (height, height, width, width)).astype(int)
        image = image[top : height - bottom, left : width - right][:, :: random.choice([1, -1])]
        image = adjust_lighting(
            image.copy(), random.normal(0, 0.12), random.normal(0, 0.015, 3), random.normal(0, 0.1)
        )
        crop = np.empty((self.job.settings.height, self.job.settings.width, 3), np.uint8)
        resize_crop_into(crop, image, self.job.settings)
        return crop

    def copy_network(self) -> Network:
        network = copy.deepcopy(self.network)
        if self.job.search_norm:
            select_chosen_blocks(network)
        return network.cpu().eval()

    def score(self, network: Network) -> float:
        """Each image is a query against all the others."""
        images = [(*image, number) for number, person in enumerate(self._validation_set) for image in person]
        paths, cameras, identities = zip(*images, strict=True)
        with Embedder(
            FunctionBackend(self.create_graph_functions(network), 8), self.job.settings
        ) as embedder:
            vectors = embed_files(embedder, paths)
        # With no person seen by two cameras, any other image has to count as a match.
        for camera_ids in (cameras, range(len(paths))):
            labels = ReidLabels(np.array(identities), np.array(camera_ids))
            _, precisions = rank_queries(vectors, labels, vectors, labels)
            if len(precisions):
                break
        return float(precisions.mean())
