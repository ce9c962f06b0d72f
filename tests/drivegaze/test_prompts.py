"""Composing, parsing and editing accident prompts."""

import re

import pytest

import drivegaze
from drivegaze.formats.prompts import (
    SWAP_GROUPS,
    find_entities,
    find_main_entity,
    format_forward_prompt,
    get_collision_clause,
    get_swap_group,
    swap_entity,
)
from drivegaze.importers import import_dataset


def test_forward_prompt_is_composed_and_parsed():
    prompt = format_forward_prompt("A car brakes hard.", "the ego-car hits a cyclist")
    assert prompt == "A car brakes hard, resulting in that the ego-car hits a cyclist"
    assert get_collision_clause(prompt) == "the ego-car hits a cyclist"
    assert find_main_entity(prompt) == "cyclist"
    assert format_forward_prompt(None, "a crash") == "a crash"
    assert find_main_entity("the ego-car skids") is None
    assert (
        find_main_entity("it evades other vehicles, pedestrians or objects, resulting in that it hits a curb") is None
    )
    assert find_entities("it leaves the bike lane at a bus stop and hits a pedestrian") == ["pedestrian"]
    assert find_entities("it hits a car door and a motorbike lane-splitting") == ["car", "motorbike"]


def test_swap_adjusts_grammar_and_ignores_the_ego_car():
    assert swap_entity("A vehicle and two cars hit the ego-car", "car", "bus") == "A bus and two buses hit the ego-car"
    assert swap_entity("ego car hits a person", "pedestrian", "ambulance") == "ego car hits an ambulance"
    assert swap_entity("a cart hits the ego-car", "car", "truck") is None


@pytest.mark.parametrize(
    ("prompt", "swap", "expected"),
    [
        ("a car turns, resulting in that car hits car", "car:bus", "a car turns, resulting in that car hits bus"),
        (
            "vans miss the coming vehicles, resulting in x",
            "car:lorry",
            "lorries miss the coming vehicles, resulting in x",
        ),
        ("A man runs and then the man falls", "people:cyclists", "A cyclist runs and then the cyclist falls"),
        ("The vehicle driver is tired", "car:pedestrian", "The pedestrian is tired"),
        ("The motorcycle rider is tired", "motorbike:truck", "The truck driver is tired"),
        ("vehicles's view", "car:child", "children's view"),
        ("the children's view", "child:van", "the vans' view"),
        ("truck tires burst", "truck:cyclist", "bicycle tires burst"),
        ("a van opens the car door in the bus lane", "car:SUV", "an SUV opens the car door in the bus lane"),
        ("An e-bike falls", "cyclist:unicycle", "A unicycle falls"),
        ("two SUVs skid", "SUV:trolleybus", "two trolleybuses skid"),
        ("it evades other vehicles, pedestrians or objects", "pedestrian:car", None),
    ],
)
def test_swap_replaces_one_road_user(prompt, swap, expected):
    assert swap_entity(prompt, *swap.split(":")) == expected


@pytest.mark.parametrize(
    ("text", "expected_categories"),
    [
        ("a man drives too fast", []),
        ("A drunk woman is still driving", []),
        ("a man in a red shirt suddenly brakes", []),
        ("a man is drunk and drives too fast", []),
        ("a man and a woman ride a scooter", ["motorbike"]),
        ("the ego-car hits a man riding a bicycle", ["cyclist"]),
        ("the ego-car hits two people on an old motorbike", ["motorbike"]),
        ("a truck hits a person who cycles home", ["truck"]),
        ("a child sitting in the back seat distracts the driver", []),
        ("the people in the ego-car are tired", []),
        ("children on the school bus scream", ["bus"]),
        ("the man behind the wheel sleeps", []),
        ("a woman driver turns", []),
        ("a child passenger screams", []),
        ("a man who is a passenger screams", []),
        ("a van driven by an old man skids", ["car"]),
        ("a motorbike carrying a child skids", ["motorbike"]),
        ("a man falls off his bike", ["cyclist"]),
        ("a man is in distracted driving", []),
        ("a man does not notice the trucks when turning or changing lanes", ["truck"]),
        ("a woman opens the taxi door", ["car"]),
    ],
)
def test_driver_rider_or_passenger_is_not_a_pedestrian(text, expected_categories):
    assert find_entities(text) == expected_categories
    assert find_main_entity(text) == next(iter(expected_categories), None)
    assert swap_entity(text, "pedestrian", "truck") is None


@pytest.mark.parametrize(
    "text",
    [
        "a man pushing a bicycle crosses",
        "a man in the bike lane stops",
        "a woman in the car park waits",
        "a man in front of the car falls",
        "a child in the car's path stops",
        "the car that hit the man drives away",
        "the car avoids a man and drives on",
        "a man crosses and a car drives too fast",
        "a man crosses and the driver brakes",
        "a man is driven over",
        "a man is hit by a car while reversing",
        "a woman carrying a child crosses",
        "a pedestrian drives too fast",
    ],
)
def test_person_near_a_vehicle_is_a_pedestrian(text):
    assert "pedestrian" in find_entities(text)
    assert "ambulance" in swap_entity(text, "pedestrian", "ambulance")


@pytest.mark.parametrize(
    ("collision", "expected_collision"),
    [
        ("the ego-car hits a pedestrian", "the ego-car hits a truck"),
        ("the man hits a child", "the man hits a truck"),
        ("the man hits another man", "the man hits another truck"),
        ("the ego-car hits a man", "the ego-car hits a truck"),
    ],
)
def test_swap_keeps_the_driver_and_replaces_the_pedestrian(collision, expected_collision):
    edited = swap_entity(format_forward_prompt("a man drives too fast", collision), "pedestrian", "truck")
    assert edited == format_forward_prompt("a man drives too fast", expected_collision)


def test_collision_clause_refers_to_the_rider_of_the_cause():
    prompt = format_forward_prompt("a man rides a bike into the road", "the ego-car hits the man")
    assert find_main_entity(prompt) == "cyclist"
    assert swap_entity(prompt, "pedestrian", "truck") is None


def test_swap_group_is_selected_by_category():
    assert [get_swap_group("Motorcycle", new_noun) for new_noun in ("vehicle", "bus", "tram")] == ["M2V", None, None]


@pytest.fixture(scope="module")
def mmau_clips(samples, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mmau")
    import_dataset("mmau", samples / "driving/restricted/mmau", directory)
    return list(drivegaze.open(directory))


def test_swap_of_every_real_caption_is_grammatical(mmau_clips):
    prompts, swap_count = {clip.prompt for clip in mmau_clips if clip.record.collision}, 0
    grammar_errors = (
        r"\ba [aeiou]|\ban [^aeiou]|s's|(pedestrian|cyclist) (driver|door|tire)|(\b\w+), \3\b|\b(\w+) hits \4\b"
    )
    for prompt in prompts:
        for old_noun, new_noun in [*SWAP_GROUPS.values(), ("pedestrian", "cyclist"), ("truck", "ambulance")]:
            categories = find_entities(get_collision_clause(prompt))
            if old_noun in categories and new_noun not in categories:
                edited, swap_count = swap_entity(prompt, old_noun, new_noun), swap_count + 1
                assert get_collision_clause(edited).lower().split().count(new_noun) == 1
                assert edited.count("go-car") == prompt.count("go-car")
                assert not re.search(grammar_errors, edited.replace("vehicles's", "").lower()), edited
    assert swap_count > 900


def test_real_causes_distinguish_drivers_from_pedestrians(mmau_clips):
    """MM-AU never says "man", so each subject is replaced with it. The rest of the text must determine the role."""
    causes = {clip.record.cause or "" for clip in mmau_clips}
    driver_pattern = (
        r"^(?:the )?(?:ego-car|vehicle|car|truck|motorcycle)(?: driver)?s?(?= (?:drives?|is driving|brakes?)\b)"
    )
    for pattern, is_pedestrian in [(driver_pattern, False), ("^pedestrian", True)]:
        texts = [re.sub(pattern, "A man", cause, flags=re.I) for cause in causes if re.match(pattern, cause, re.I)]
        assert len(texts) >= 5
        assert [text for text in texts if (find_main_entity(text) == "pedestrian") != is_pedestrian] == []
