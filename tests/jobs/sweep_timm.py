"""A script with timm's dataset and loader that knows nothing of Potluck."""

import timm.data
import timm.utils
import torch

from jobs.sweep import EPOCHS, count_call, meet, parser


def counted(label):
    count_call(args.folder)
    return label


args = parser.parse_args()
if __name__ == "__main__":
    timm.utils.random_seed(42)
    photos = timm.data.create_dataset("", str(args.folder / "photos"), target_transform=counted)
    loader = timm.data.create_loader(
        photos,
        (3, 16, 16),
        args.batch_size,
        is_training=True,
        auto_augment="rand-m9-mstd0.5",
        re_prob=0.25,
        num_workers=1,
        device=torch.device("cpu"),
    )
    model = torch.nn.Linear(3 * 16 * 16, 2)
    optimizer = torch.optim.SGD(model.parameters(), args.lr)
    for _ in range(EPOCHS):
        for images, labels in loader:
            meet(args.folder, "began")
            torch.nn.functional.cross_entropy(model(images.flatten(1)), labels).backward()
            optimizer.step(), optimizer.zero_grad()
    meet(args.folder, "ended")
