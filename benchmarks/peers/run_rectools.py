"""RecTools' eSASRec (Tikhonovich et al. 2025), with early stopping on the validation window."""

import time

import torch
from pytorch_lightning import seed_everything
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.transformers.lightning import TransformerLightningModule
from rectools.models.nn.transformers.ligr import LiGRLayers
from rectools.models.nn.transformers.negative_sampler import CatalogUniformSampler
from torch.nn.functional import embedding

from benchmarks.peers.protocol import LIST_LENGTH, load_task

# The authors' configuration for Amazon Toys, from configs/paper/loo/s3_toys_ligr.yaml in
# github.com/blondered/transformer_benchmark. It has 256 factors, which cost four times as much on a
# CPU, so n_factors is that of their MovieLens-1M configuration.
ESASREC_PARAMETERS = {
    "transformer_layers_type": LiGRLayers,
    "transformer_layers_kwargs": {"ff_factors_multiplier": 1},
    "use_key_padding_mask": True,
    "n_factors": 64,
    "session_max_len": 50,
    "n_blocks": 1,
    "n_heads": 1,
    "dropout_rate": 0.2,
    "loss": "sampled_softmax",
    "n_negatives": 256,
}
LEARNING_RATES = (0.005, 0.001)  # The published rate, 0.001, converges slowly for a CPU budget.
SEQUENCES_PER_CHUNK = 32
EPOCHS_PER_VALIDATION = 3
PATIENCE_EPOCHS = 12
MAX_EPOCHS = 200


class SequenceNegativeSampler(CatalogUniformSampler):
    """Draws one set of negatives for each sequence, where RecTools draws one for each position."""

    def get_negatives(self, batch_dict, lowest_id, highest_id, session_len_limit=None, **kwargs):
        return super().get_negatives(batch_dict, lowest_id, highest_id, session_len_limit=1)


class CpuTrainingModule(TransformerLightningModule):
    """Computes RecTools' sampled softmax loss with less work, for one set of negatives a sequence.

    RecTools gathers an embedding for every position and negative, and encodes all the padding.
    Here the logits are one matrix product, and sequences of similar length are trimmed together.
    """

    def training_step(self, batch, batch_idx):
        items = self.torch_model.item_model.get_all_embeddings()
        lengths = batch["y"].count_nonzero(dim=1)
        loss_sum = 0
        for rows in lengths.argsort().split(SEQUENCES_PER_CHUNK):
            length = lengths[rows].max()
            inputs, targets = batch["x"][rows, -length:], batch["y"][rows, -length:]
            sessions = self.torch_model.encode_sessions({"x": inputs}, items)
            positive_logits = (sessions * embedding(targets, items)).sum(dim=-1, keepdim=True)
            negative_logits = sessions @ embedding(batch["negatives"][rows, 0], items).mT
            logits = torch.cat([positive_logits, negative_logits], dim=-1)
            loss_sum -= logits.log_softmax(dim=-1)[..., 0][targets != 0].sum()
        return loss_sum / lengths.sum()


def create_model(**parameters):
    seed_everything(0, verbose=False)
    return SASRecModel(
        negative_sampler_type=SequenceNegativeSampler,
        lightning_module_type=CpuTrainingModule,
        **ESASREC_PARAMETERS | parameters,
    )


def build_dataset(split):
    events = split.events.to_pandas()
    events[Columns.Datetime] = events.pop("time").dt.tz_localize(None)
    events[Columns.Weight] = 1
    return Dataset.construct(events)


def generate_lists(model, dataset, split):
    table = model.recommend(
        split.users,
        dataset,
        k=LIST_LENGTH,
        filter_viewed=not split.repeats,
        on_unsupported_targets="ignore",
    )
    return table.groupby(Columns.User)[Columns.Item].agg(list).to_dict()


def validate_learning_rate(task, dataset, learning_rate, budget_seconds):
    """Train on the validation split. Return the NDCG by epoch count, and the reason to stop."""
    deadline = time.process_time() + budget_seconds
    model = create_model(lr=learning_rate)
    ndcg_by_epochs = {}
    for epochs in range(EPOCHS_PER_VALIDATION, MAX_EPOCHS + 1, EPOCHS_PER_VALIDATION):
        model.fit_partial(dataset, EPOCHS_PER_VALIDATION, EPOCHS_PER_VALIDATION)
        lists = generate_lists(model, dataset, task.validation)
        ndcg_by_epochs[epochs] = task.score_validation_lists(lists)
        if epochs - max(ndcg_by_epochs, key=ndcg_by_epochs.get) >= PATIENCE_EPOCHS:
            return ndcg_by_epochs, "early stopping"
        if time.process_time() >= deadline:
            return ndcg_by_epochs, "budget"
    return ndcg_by_epochs, "epoch limit"


def main():
    torch.set_num_threads(1)
    task = load_task()
    dataset = build_dataset(task.validation)
    ndcg_by_setting, runs = {}, []
    for index, rate in enumerate(LEARNING_RATES):
        remaining_fit_count = len(LEARNING_RATES) - index + 1  # The final refit is one of them.
        budget_seconds = (task.budget_seconds - time.process_time()) / remaining_fit_count
        ndcg_by_epochs, stop_reason = validate_learning_rate(task, dataset, rate, budget_seconds)
        ndcg_by_setting |= {(rate, epochs): ndcg for epochs, ndcg in ndcg_by_epochs.items()}
        runs.append({"lr": rate, "stop_reason": stop_reason, "ndcg_by_epochs": ndcg_by_epochs})
    rate, epochs = max(ndcg_by_setting, key=ndcg_by_setting.get)
    dataset = build_dataset(task.final)
    model = create_model(lr=rate, epochs=epochs).fit(dataset)
    details = {"parameters": {"lr": rate, "epochs": epochs}, "validation_runs": runs}
    task.write_result("rectools", generate_lists(model, dataset, task.final), details)


if __name__ == "__main__":
    main()
