"""What each cause means, where it usually comes from, and what usually cures it. Backticks mark code."""

from __future__ import annotations

from dataclasses import dataclass

PADDING_COLLATE = """\
def collate(items):  # DataLoader(..., collate_fn=collate)
    if isinstance(items[0], dict):
        return {key: collate([item[key] for item in items]) for key in items[0]}
    if isinstance(items[0], tuple):
        return [collate(parts) for parts in zip(*items)]
    if not getattr(items[0], "ndim", 0):
        return torch.utils.data.default_collate(items)
    tensors = [torch.as_tensor(item) for item in items]
    batch = tensors[0].new_zeros(len(tensors), *map(max, zip(*(tensor.shape for tensor in tensors))))
    for row, tensor in zip(batch, tensors):
        row[tuple(map(slice, tensor.shape))] = tensor
    return batch"""


@dataclass(frozen=True, slots=True)
class Cure:
    """General advice for a cause. Unlike a `Fix`, it has not been tried on any run."""

    advice: str
    # Python, with `torch` and `torch.nn.functional as F` imported.
    code: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Cause:
    """One entry of the catalogue. `name` is what a report's `cause` holds."""

    name: str
    title: str
    meaning: str
    origins: tuple[str, ...]
    cures: tuple[Cure, ...]


_TABLE = (
    Cause(
        name="zero-division",
        title="Division by zero",
        meaning="A divisor was exactly 0. That gives Inf, or NaN when the numerator is 0 as well.",
        origins=(
            "A loss is divided by the sum of a mask, and one sample's mask is empty.",
            "A blank, padded or constant input is divided by its norm or its standard deviation.",
            "A crop or a slice missed the data and left only zeros.",
        ),
        cures=(
            Cure("Ask first whether the zeros belong there. If they do not, mend the line that made them."),
            Cure(
                "If a count may be 0, put a floor under it. Every other result stays the same.",
                "mean = (losses * mask).sum() / mask.sum().clamp(min=1)",
            ),
            Cure(
                "For a norm or a deviation, add a small number under the root, which keeps the gradient finite too.",
                "scaled = (x - x.mean()) / (x.var() + 1e-6).sqrt()",
            ),
        ),
    ),
    Cause(
        name="domain",
        title="Argument outside a function's domain",
        meaning=(
            "A function got a finite argument for which it has no finite value, as in `log(0)`, `sqrt(-1)`, "
            "`acos(1.0001)` or a negative number to a fractional power."
        ),
        origins=(
            "A softmax or a sigmoid rounded to exactly 0 or 1 before a `log`.",
            "Rounding took a variance or a squared distance just below 0, or a cosine just above 1.",
            "A network's raw output is used where only positive values make sense.",
        ),
        cures=(
            Cure("Stay in log space, and never form the probability.", "log_probs = F.log_softmax(logits, dim=-1)"),
            Cure(
                "Clamp a value that only rounding can push out. Stop short of the edge, where the slope is infinite.",
                "angle = cosine.clamp(-1 + 1e-6, 1 - 1e-6).acos()",
            ),
            Cure("Make an output positive by construction.", "log_scale = (F.softplus(raw) + 1e-6).log()"),
        ),
    ),
    Cause(
        name="overflow",
        title="Overflow",
        meaning=(
            "The inputs were finite, and the result was too large for its dtype. "
            "float16 ends at 65,504; bfloat16 and float32 end near 3.4e38."
        ),
        origins=(
            "A sum, a square or a matrix product is held in float16.",
            "A model that was trained in bfloat16 is run in float16.",
            "`exp` gets more than 11 in float16, or more than 88 in float32.",
            "Raw sensor values or a no-data marker reach the model unscaled.",
        ),
        cures=(
            Cure(
                "Use bfloat16 where the hardware has it. It has the range of float32, and fewer digits than float16.",
                "with torch.autocast(x.device.type, dtype=torch.bfloat16):\n    y = layer(x)",
            ),
            Cure(
                "Keep float32 wherever the values are large. Casting back too soon overflows again.",
                "with torch.autocast(x.device.type, enabled=False):\n"
                "    y = F.layer_norm(layer(x.float()), [layer.out_features])",
            ),
            Cure("Use a form that never holds the large value.", "log_total = torch.logsumexp(scores, dim=-1)"),
        ),
    ),
    Cause(
        name="underflow",
        title="Underflow to zero",
        meaning=(
            "A small number was rounded to 0 by its dtype, and was then used as a divisor or given to `log`. "
            "float16 holds nothing between 0 and 6e-8."
        ),
        origins=(
            "An epsilon such as 1e-8 or 1e-12 is added in float16, where it is 0.",
            "Adam updates float16 parameters, so both its `eps` and the squared gradients vanish.",
            "Many probabilities are multiplied together.",
        ),
        cures=(
            Cure(
                "Do the small arithmetic in float32, and cast the result back.",
                "wide = x.float()\ny = (wide * (wide.square().mean(-1, keepdim=True) + 1e-8).rsqrt()).to(x.dtype)",
            ),
            Cure(
                "Keep trained parameters in float32, and leave half precision to autocast.",
                "optimizer = torch.optim.Adam(model.float().parameters())",
            ),
            Cure("Add logarithms in place of multiplying.", "log_likelihood = probs.log().sum()"),
        ),
    ),
    Cause(
        name="singular-gradient",
        title="Singular gradient",
        meaning=(
            "The forward pass was finite, but it passed through a point where the derivative is infinite or "
            "undefined. The loss looks healthy and the gradients are not."
        ),
        origins=(
            "`sqrt` or a fractional power of exactly 0, as in the distance from a point to itself.",
            "`acos` or `asin` of exactly 1 or -1, as when a prediction becomes perfect.",
            "`torch.where` hides a bad branch in forward, and backward multiplies that branch's slope by 0.",
        ),
        cures=(
            Cure(
                "Keep the argument off the singular point. A number added after the root does not help.",
                "distance = ((a - b).square().sum(-1) + 1e-12).sqrt()",
            ),
            Cure(
                "Mask the input of the function as well as its output.",
                "safe = torch.where(x > 0, x, 1.0)\ny = torch.where(x > 0, safe.log(), 0.0)",
            ),
        ),
    ),
    Cause(
        name="inf-arithmetic",
        title="Arithmetic on an intended infinity",
        meaning="An infinity that was put there on purpose met `inf - inf` or `0 * inf`, and both are NaN.",
        origins=(
            "Every position in a row of attention scores is masked with `-inf` before the softmax.",
            "An entropy or a KL divergence multiplies a masked probability of 0 by its logarithm.",
            "An additive mask is built as `(1 - mask) * -inf`.",
        ),
        cures=(
            Cure(
                "Mask with the lowest finite number. A fully masked row then comes out uniform, so zero it afterwards.",
                "weights = scores.masked_fill(~keep, torch.finfo(scores.dtype).min).softmax(-1) * keep",
            ),
            Cure(
                "Take the infinities out before the product.",
                "entropy = -(log_probs.exp() * log_probs.masked_fill(~keep, 0.0)).sum(-1)",
            ),
        ),
    ),
    Cause(
        name="empty-reduction",
        title="Reduction over too few elements",
        meaning="A mean was taken of no elements, or a standard deviation of only one. Both come to 0 / 0.",
        origins=(
            "A mask selected nothing: no positive anchor, no valid pixel, no sample of some class.",
            "Every target equals `ignore_index`, often because truncation cut the answer off.",
            "The last batch of an epoch holds one sample.",
        ),
        cures=(
            Cure(
                "Sum, and divide by a count of at least 1. The graph stays connected, which DDP needs.",
                'total = F.cross_entropy(logits, targets, reduction="sum")\n'
                "loss = total / (targets != -100).sum().clamp(min=1)",
            ),
            Cure(
                "Drop a short last batch.",
                "loader = torch.utils.data.DataLoader(dataset, batch_size=8, drop_last=True)",
            ),
            Cure("Filter out samples that have no target, or truncate them from the other end."),
        ),
    ),
    Cause(
        name="bad-input",
        title="Bad value in the input",
        meaning="The batch already held NaN or Inf when it reached the model.",
        origins=(
            "A file marks missing values with NaN or Inf, as depth maps, rasters and tables often do.",
            "Preprocessing divided by the range of a constant sample, or took the logarithm of silence.",
            "A simulator or an environment returned it.",
        ),
        cures=(
            Cure("Run `whynan scan` on the dataset to find every such item, then mend or drop them."),
            Cure(
                "Select the valid targets before any arithmetic. Multiplying by a mask fails, since `0 * nan` is NaN.",
                "valid = target.isfinite()\n"
                "loss = (prediction[valid] - target[valid]).abs().sum() / valid.sum().clamp(min=1)",
            ),
            Cure(
                "Fill missing inputs with a neutral value. By default `nan_to_num` turns Inf into a huge number.",
                "x = torch.nan_to_num(x, nan=0.0, posinf=0.0, neginf=0.0)",
            ),
        ),
    ),
    Cause(
        name="bad-state",
        title="Bad value in the model's state",
        meaning="A parameter, a buffer or the optimizer's state already held NaN or Inf before the step began.",
        origins=(
            "A checkpoint was saved after its run had gone bad.",
            "Weights beyond 65,504 were converted to float16.",
            "BatchNorm statistics took in a bad batch. A GradScaler skips the update, but not the statistics.",
        ),
        cures=(
            Cure("Run `whynan inspect` on each checkpoint, and go back to the last clean one."),
            Cure(
                "If only BatchNorm's statistics are bad, reset them and let them fill again in training mode.",
                "for module in model.modules():\n"
                '    if hasattr(module, "reset_running_stats"):\n'
                "        module.reset_running_stats()",
            ),
        ),
    ),
    Cause(
        name="uninitialized",
        title="Uninitialised memory",
        meaning=(
            "Memory was read before anything had been written to it. It holds whatever was there before, "
            "so the fault may come and go between runs."
        ),
        origins=(
            "A parameter is made with `torch.empty` or `torch.Tensor(n)` and never initialised.",
            "A model is moved off the meta device with `to_empty`, and the checkpoint lacks some of its keys.",
            "A buffer is allocated at full size and only partly filled.",
        ),
        cures=(
            Cure(
                "Give every tensor a value when it is made.",
                "weight = torch.nn.Parameter(torch.nn.init.xavier_uniform_(torch.empty(rows, columns)))",
            ),
            Cure("Load checkpoints with `strict=True`, or initialise whatever `missing_keys` lists."),
        ),
    ),
    Cause(
        name="divergence",
        title="Divergence",
        meaning=(
            "The updates spoiled the weights, in one step or as the loss grew over many, until something overflowed. "
            "The line that failed is only where that ended."
        ),
        origins=(
            "The learning rate is too high, often just as warm-up reaches its peak.",
            "Inputs or targets are far from unit scale.",
            "L-BFGS runs without a line search.",
        ),
        cures=(
            Cure("Go back to a checkpoint from before the rise, and lower the learning rate or warm up for longer."),
            Cure(
                "Clip the gradients between `backward` and `step`. With a GradScaler, call `unscale_` first.",
                "torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)",
            ),
            Cure("Standardise the inputs and targets. A wider dtype only delays the overflow."),
        ),
    ),
    Cause(
        name="outlier-sample",
        title="Outlying sample",
        meaning="The loss or the gradient norm jumped but stayed finite, because one sample is far from the usual.",
        origins=(
            "One record has another unit or bit depth, or a placeholder such as -9999.",
            "A document is one token repeated, or is not text at all.",
        ),
        cures=(
            Cure(
                "Mend or filter such items where they are read. `whynan scan` looks for others that are out of range."
            ),
            Cure("Use a loss that grows slowly with the error, such as `F.huber_loss`."),
            Cure("Run with `--spikes --on-fault skip`, which drops those updates and lists their items."),
        ),
    ),
    Cause(
        name="near-singularity",
        title="Near a singularity",
        meaning=(
            "The loss or the gradient norm jumped but stayed finite. The data is ordinary, but an operator came "
            "close to a point where it or its derivative is infinite, and amplified it."
        ),
        origins=(
            "A deviation, a norm or a probability that is divided by is tiny for one sample.",
            "A vector of zeros, such as a new embedding row, passes through a normalisation.",
        ),
        cures=(
            Cure(
                "Bound the divisor at a size that matters for the data, with `clamp`. A tiny epsilon only prevents NaN."
            ),
            Cure("Leave out the places where the quantity has no meaning, such as the direction of a zero vector."),
        ),
    ),
    Cause(
        name="bad-update",
        title="Damaging update",
        meaning="The loss jumped but stayed finite, because an update damaged the weights. Any batch would show it.",
        origins=(
            "The schedule raised the learning rate on a model that had converged.",
            "A resume loaded the weights but not the optimizer's state.",
            "Adam's second moment decayed while a parameter got no gradient.",
            "A layer was unfrozen at the full learning rate.",
        ),
        cures=(
            Cure("Go back to a checkpoint from before the update. Skipping later steps does not undo it."),
            Cure("Save and load the state of the optimizer and of the scheduler with the weights."),
            Cure("Warm the learning rate up after any restart, and for any layer that joins the training."),
        ),
    ),
    Cause(
        name="kernel",
        title="Faulty kernel",
        meaning=(
            "The maths has a finite answer, but the operator's implementation gave another, "
            "or it read or wrote outside its tensors."
        ),
        origins=(
            "A custom kernel gets an index wrong at an edge, or assumes that its input is contiguous.",
            "A vendor library has a fault for one device, dtype or shape.",
            "A kernel leaves part of its output unwritten.",
        ),
        cures=(
            Cure("If the kernel is your own, mend its indexing. `whynan.check_kernel` shows the fault on any call."),
            Cure(
                "If it is a library's, steer that one call to another dtype, memory layout or backend.",
                "with torch.autocast(x.device.type, enabled=False):\n    y = layer(x.float().contiguous())",
            ),
            Cure(
                "Run `whynan doctor` to check this machine's kernels, and try another version of torch or the driver."
            ),
            Cure("Send the kernel's authors the archive from `whynan export`. Replacing the NaN leaves the fault."),
        ),
    ),
    Cause(
        name="ragged-batch",
        title="Samples of different shapes",
        meaning="The samples of a batch differ in shape, so they cannot be stacked. A batch size of 1 hides this.",
        origins=(
            "Images, scans or sequences come in several sizes.",
            "A few files have another number of channels, such as grey among RGB.",
            "Each sample has its own number of boxes or labels.",
        ),
        cures=(
            Cure("Crop or resize every sample to one shape in the dataset, or batch samples of one shape together."),
            Cure(
                "Pad in a `collate_fn`, and mask the padding in the loss.",
                PADDING_COLLATE,
            ),
        ),
    ),
    Cause(
        name="unknown",
        title="Unknown cause",
        meaning="A value went bad, but the evidence did not settle why. The report says what was not seen.",
        origins=(
            "The value was born where whynan does not record, such as in a step that is compiled as a whole.",
            "The fault did not come back when the step was replayed.",
            "The operator is one that no rule describes.",
        ),
        cures=(
            Cure("Run `whynan rerun`, which starts the script again and watches the failing step in full."),
            Cure("Run once without `torch.compile` and without `--light`."),
            Cure("If the fault moves from run to run, check the machine with `whynan doctor`."),
        ),
    ),
)

CAUSES = {cause.name: cause for cause in _TABLE}
