"""Trains a small classifier on scikit-learn's handwritten digits, with augmentation in the workers. Needs no torch."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import loaderpool

EPOCHS = 40


class AugmentedDigits:
    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        rng = loaderpool.rng()  # this sample's own generator, the same whichever worker loads it
        image = self.images[index]
        if rng.random() < 0.3:
            image = np.roll(image, rng.choice([-1, 1]), axis=1)
        return (image + rng.normal(0, 0.05, image.shape)).ravel(), self.labels[index]


def main() -> None:
    digits = load_digits()
    images, held_out, labels, answers = train_test_split(digits.images / 16, digits.target, random_state=0)
    model = MLPClassifier((128,), learning_rate_init=0.003, random_state=0)
    dataset = AugmentedDigits(images, labels)
    threadpool_limits(1)  # for matrices this small, BLAS's threads would only take cores from the workers

    with loaderpool.Loader(dataset, 64, shuffle=True, seed=0, num_workers=2, persistent_workers=True) as loader:
        with tqdm(total=EPOCHS * len(loader), unit="batch") as bar:
            for _ in range(EPOCHS):
                for pixels, targets in loader:
                    model.partial_fit(pixels, targets, classes=range(10))
                    bar.update()
        print(f"\nThe last epoch:\n{loader.stats()}\n")

    print(f"Held-out accuracy: {model.score(held_out.reshape(len(held_out), -1), answers):.1%}")


if __name__ == "__main__":
    main()
