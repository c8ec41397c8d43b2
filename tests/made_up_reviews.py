"""Restaurant reviews made from templates, and short runs that train text models on them."""

import csv
import random

import conceptserve_training

CONCEPTS = ("food", "service")
SENTENCES = {
    ("food", "good"): ["The soup was delicious.", "A tasty pasta!", "The crème brûlée was superb."],
    ("food", "bad"): ["The soup was stale.", "A burnt pasta!", "The bread was mouldy."],
    ("service", "good"): ["Our waiter was friendly.", "Attentive staff."],
    ("service", "bad"): ["Our waiter was rude.", "Careless staff."],
}
FILLERS = [
    "We came on Sunday.",
    "It is near the station.",
    "I went with my sister.",
    "We sat down.",
]


def write(folder):
    """Rows with one `original` differ only in their aspects. Some `service` labels are blank."""
    from conceptserve_training.inputs.texts.toy_encoder import write_toy_encoder

    chance, rows = random.Random(0), [["review", "mood", "stars", *CONCEPTS, "original"]]
    for original in range(100):
        fillers = chance.choices(FILLERS, k=chance.choice([1, 2, 2, 3, 7]))
        places = [chance.randrange(len(fillers) + 1) for _ in CONCEPTS]
        for _ in range(3):
            values = chance.choice(["good", "bad"]), chance.choice(["good", "bad", "not mentioned"])
            parts = list(fillers)
            for key, place in zip(zip(CONCEPTS, values, strict=True), places, strict=True):
                parts[place:place] = [chance.choice(SENTENCES[key])] if key in SENTENCES else []
            stars = 3 + values.count("good") - values.count("bad")
            mood = "happy" if stars > 3 else "unhappy" if stars < 3 else "mixed"
            service = values[1] if chance.random() > 0.1 else ""
            rows.append([" ".join(parts), mood, stars, values[0], service, original])
    with (folder / "reviews.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    text = " ".join(FILLERS + [one for own in SENTENCES.values() for one in own]).lower()
    words = text.replace("crème brûlée", "creme brulee").replace(".", "").replace("!", "").split()
    write_toy_encoder(folder / "encoder", words)
    return folder / "reviews.csv"


def train(family, reviews, settings=None, **options):
    own = {} if family == "linear" else {"backbone": str(reviews.with_name("encoder"))}
    own |= {"concepts": CONCEPTS, "learning_rate": 0.02} if family == "cbm" else {}
    own |= {"learning_rate": 0.03} if family == "protopnet" else {}
    options = {"name": family, "text": "review", "label": "mood", "group": "original"} | options
    return conceptserve_training.train(family, reviews, settings=own | (settings or {}), **options)
