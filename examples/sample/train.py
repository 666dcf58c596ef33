"""Trains the sample detector on generated scenes and saves its weights."""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .loss import detection_loss
from .network import BoxDecoder, Logits, Network
from .scenes import IMAGE_SIZE, TRAINING_SEEDS, Scene, make_scene

BATCH_SIZE = 16
PEAK_LEARNING_RATE = 6e-3


def make_batch(scenes: list[Scene], rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Return images, zero-padded boxes and classes, each scene mirrored and turned at random."""
    images, all_boxes, classes = [], [], []
    for index in rng.integers(len(scenes), size=BATCH_SIZE):
        image, boxes = scenes[index].image, scenes[index].boxes.copy()
        if rng.random() < 0.5:
            image = image.transpose(1, 0, 2)
            boxes = boxes[:, [1, 0, 2, 3, 4]]
            boxes[:, 4] = math.pi / 2 - boxes[:, 4]
        for column, image_axis in ((0, 1), (1, 0)):
            if rng.random() < 0.5:
                image = np.flip(image, image_axis)
                boxes[:, column] = IMAGE_SIZE - boxes[:, column]
                boxes[:, 4] *= -1
        images.append(image)
        all_boxes.append(torch.from_numpy(boxes).float())
        classes.append(torch.from_numpy(scenes[index].classes))
    return (
        torch.from_numpy(np.ascontiguousarray(np.stack(images))).permute(0, 3, 1, 2) / 255,
        pad_sequence(all_boxes, batch_first=True),
        pad_sequence(classes, batch_first=True),
    )


def train(steps: int, seed: int, bfloat16: bool) -> Network:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    scenes = [make_scene(scene_seed) for scene_seed in TRAINING_SEEDS]
    network, decoder = Network().to(memory_format=torch.channels_last), BoxDecoder()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, PEAK_LEARNING_RATE, total_steps=steps, pct_start=0.1
    )
    started = time.monotonic()
    for step in range(1, steps + 1):
        images, boxes, classes = make_batch(scenes, rng)
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            logits = network(images)
        loss = detection_loss(Logits(*(part.float() for part in logits)), decoder, boxes, classes)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 5.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            elapsed = time.monotonic() - started
            print(f"step {step}/{steps}  loss {loss.item():.3f}  {elapsed:.0f} s", flush=True)
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="where to save the weights")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0, help="for initial weights and batches")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--bfloat16", action="store_true", help="faster on CPUs that support it")
    args = parser.parse_args()
    args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(args.threads)
    torch.save(train(args.steps, args.seed, args.bfloat16).state_dict(), args.checkpoint)


if __name__ == "__main__":
    main()
