"""Composing, parsing and editing accident prompts, for generation and evaluation."""

import re
from itertools import pairwise

from drivegaze.formats.occupants import PERSON_NOUNS, is_occupant

CAUSAL_CONNECTOR = "resulting in that"
"""The words that join the cause clause to the collision clause in a forward prompt."""

ENTITY_NOUNS: dict[str, tuple[str, ...]] = {
    "pedestrian": ("pedestrian", "person", "walker", "man", "woman", "child"),
    "cyclist": ("cyclist", "bicyclist", "bicycle", "bike", "e-bike"),
    "motorbike": ("motorbike", "motorcycle", "motorcyclist", "scooter", "moped"),
    "car": ("car", "vehicle", "taxi", "van"),
    "truck": ("truck", "lorry"),
    "bus": ("bus",),
}
"""The nouns that name each category of road user."""

SWAP_GROUPS: dict[str, tuple[str, str]] = {
    "P2V": ("pedestrian", "car"),
    "V2P": ("car", "pedestrian"),
    "V2M": ("car", "motorbike"),
    "V2C": ("car", "cyclist"),
    "V2T": ("car", "truck"),
    "M2V": ("motorbike", "car"),
}
"""The (old, new) categories of the entity swaps in the paper's figure 8. Its "vehicle" is MM-AU's "car"."""

_CATEGORY_BY_NOUN = {noun: category for category, nouns in ENTITY_NOUNS.items() for noun in nouns}
_PLURALS = {"person": "people", "man": "men", "woman": "women", "child": "children", "deer": "deer", "sheep": "sheep"}
"""The irregular plural forms."""
_CONNECTOR = re.compile(r"resulting in(?: that)?\b", re.IGNORECASE)
_GENERIC_PHRASE = re.compile(r"other vehicles, pedestrians or objects|\w+ (?:lane|park)\b(?!-)|bus stop\b", re.I)
_DOOR_SUFFIX = re.compile(r" door\b", re.IGNORECASE)
_CONJUNCTION = re.compile(r", |,? (?:and|or) (?:\w+ )?", re.IGNORECASE)
_VOWEL_SOUND = re.compile(r"(?i:(?!uni|use|uti|eu|one)[aeiou]|hour)|[FHLMNRSX][A-Z]")
_NEW_REFERENT = re.compile(r"\b(?:an? \w+|another|other|second|two|three|some|several|walking|crossing) $", re.I)


def _to_plural(noun: str) -> str:
    modifiers, space, word = noun.rpartition(" ")
    if word.lower() in _PLURALS:
        return modifiers + space + _PLURALS[word.lower()]
    if re.search("[^aeiou]y$", word):
        return noun[:-1] + "ies"
    return noun + ("es" if word.endswith(("s", "x", "ch", "sh")) else "s")


_SINGULARS = {_to_plural(noun): noun for noun in _CATEGORY_BY_NOUN}
_SINGULARS |= {"persons": "person", "busses": "bus", "cyclies": "cyclist"}  # "cyclies" is a misspelling in MM-AU


def _compile_mention_pattern(nouns: tuple[str, ...]) -> re.Pattern[str]:
    """Match any of `nouns`, singular or plural, with its article and a possessive or a compound ("car driver").

    The ego-car does not match, because it carries the camera and is not an entity in the scene.
    """
    plurals = {*map(_to_plural, nouns), *(plural for plural, noun in _SINGULARS.items() if noun in nouns)}
    singular, plural = ("|".join(map(re.escape, forms)) for forms in (nouns, sorted(plurals)))
    return re.compile(
        rf"(?P<article>\ban? )?(?<!ego[-\s])\b(?P<noun>{singular}|(?P<plural>{plural}))\b"
        r"(?:(?P<possessive>['\u2019]s\b|(?<=s)['\u2019](?= )|'(?= vision))"
        r"|(?P<compound> (?:driver|rider|tire|tyre)s?\b))?",
        re.IGNORECASE,
    )


def _find_mentions(nouns: tuple[str, ...], text: str) -> list[re.Match[str]]:
    """Return the matches of `nouns` that refer to a road user, which excludes phrases such as "the bike lane"."""
    generic_offsets = {offset for match in _GENERIC_PHRASE.finditer(text) for offset in range(*match.span())}
    matches = _compile_mention_pattern(nouns).finditer(text)
    return _exclude_occupants([match for match in matches if match.end() - 1 not in generic_offsets])


def _exclude_occupants(mentions: list[re.Match[str]]) -> list[re.Match[str]]:
    """Remove the people who drive, ride or are passengers, and later references to them ("a man drives ... the man").

    The noun "pedestrian" is never removed, because a swap keeps the verb: "a pedestrian drives too fast".
    """
    remaining, occupant_nouns = [], set()
    for mention in mentions:
        noun = mention["noun"].lower()
        before, after = mention.string[: mention.start()], mention.string[mention.end() :]
        if _SINGULARS.get(noun, noun) not in PERSON_NOUNS:
            remaining.append(mention)
        elif mention["compound"] or is_occupant(before, after):
            occupant_nouns.add(noun)
        elif noun not in occupant_nouns or mention["article"] or _NEW_REFERENT.search(before):
            occupant_nouns.discard(noun)
            remaining.append(mention)
    return remaining


def format_forward_prompt(cause: str | None, collision: str | None) -> str:
    """Return "<cause>, resulting in that <collision>", or one clause alone if the other is missing."""
    return f", {CAUSAL_CONNECTOR} ".join(
        clause.strip().rstrip(".") for clause in (cause, collision) if clause and clause.strip()
    )


def get_collision_clause(prompt: str) -> str:
    """Return the text after "resulting in (that)", or the entire `prompt` if it does not contain those words."""
    return _CONNECTOR.split(prompt)[-1].strip(" ,.")


def get_entity_category(noun: str) -> str | None:
    """Return the key of `ENTITY_NOUNS` that a singular or plural `noun` belongs to, or None."""
    word = noun.strip().lower()
    return _CATEGORY_BY_NOUN.get(_SINGULARS.get(word, word))


def find_entities(text: str) -> list[str]:
    """Return the distinct road user categories in `text`, in order. A person in or on a vehicle is not a pedestrian."""
    categories = (get_entity_category(mention["noun"]) for mention in _find_mentions(tuple(_CATEGORY_BY_NOUN), text))
    return list(dict.fromkeys(filter(None, categories)))


def find_main_entity(prompt: str) -> str | None:
    """Return the category of the first road user in the collision clause, or else in the entire `prompt`."""
    mentions, collision_start = _find_mentions(tuple(_CATEGORY_BY_NOUN), prompt), _find_collision_start(prompt)
    mentions = [mention for mention in mentions if mention.start() >= collision_start] or mentions
    return get_entity_category(mentions[0]["noun"]) if mentions else None


def _find_collision_start(prompt: str) -> int:
    return max((match.end() for match in _CONNECTOR.finditer(prompt)), default=0)


def get_swap_group(old_noun: str, new_noun: str) -> str | None:
    """Return the key of `SWAP_GROUPS` for replacing `old_noun` with `new_noun`, or None if there is no such group."""
    categories = get_entity_category(old_noun), get_entity_category(new_noun)
    return next((name for name, pair in SWAP_GROUPS.items() if pair == categories), None)


def swap_entity(prompt: str, old_noun: str, new_noun: str) -> str | None:
    """Replace one road user, named by `old_noun` or a synonym, with `new_noun`. Return None if there is none.

    Articles, plurals and possessives are adjusted. If two road users of one category collide, the one that is hit is
    replaced, and the cause clause is unchanged. Otherwise the first one in the cause clause is replaced as well.
    """
    new_noun, collision_start = _SINGULARS.get(new_noun.lower(), new_noun), _find_collision_start(prompt)
    mentions = _find_mentions(ENTITY_NOUNS.get(get_entity_category(old_noun) or "", (old_noun,)), prompt)
    mentions = [match for match in mentions if not _DOOR_SUFFIX.match(prompt, match.end())]  # no "pedestrian door"
    cause_groups = _group_by_referent([match for match in mentions if match.start() < collision_start])
    collision_groups = _group_by_referent([match for match in mentions if match.start() >= collision_start])
    selected_groups = collision_groups[-1:] if len(collision_groups) > 1 else cause_groups[:1] + collision_groups
    for match in reversed([match for group in selected_groups for match in group]):
        prompt = prompt[: match.start()] + _format_replacement(match, new_noun) + prompt[match.end() :]
    return prompt if selected_groups else None


def _group_by_referent(mentions: list[re.Match[str]]) -> list[list[re.Match[str]]]:
    """Group the mentions of one clause: "a car and two vans" form one group, and so do "a car ... the car"."""
    groups = [mentions[:1]] if mentions else []
    for previous, mention in pairwise(mentions):
        separator = mention.string[previous.end() : mention.start()]
        is_back_reference = separator.lower().endswith(" the ") and bool(previous["plural"]) == bool(mention["plural"])
        if is_back_reference or _CONJUNCTION.fullmatch(separator):
            groups[-1].append(mention)
        else:
            groups.append([mention])
    return groups


def _format_replacement(mention: re.Match[str], noun: str) -> str:
    """Return `noun` with the article, plural form, possessive, compound and capitalization of `mention`."""
    compound, category, is_plural = mention["compound"] or "", get_entity_category(noun), bool(mention["plural"])
    if compound.lower().startswith((" tire", " tyre")):
        if category == "pedestrian":
            return mention[0]
        noun = "bicycle" if category == "cyclist" else noun
    elif compound and (category == "pedestrian" or noun.lower().endswith("cyclist")):  # no "cyclist driver"
        compound, is_plural = "", compound.lower().endswith("s")
    elif compound and category in ("car", "truck", "bus"):
        compound = compound.replace(" rider", " driver")
    noun = _to_plural(noun) if is_plural else noun
    article = ("an " if _VOWEL_SOUND.match(noun) else "a ") if mention["article"] else ""
    possessive = ("'" if is_plural and noun.endswith("s") else "'s") if mention["possessive"] else ""
    text, old_text = article + noun + possessive + compound, mention[0]
    is_capital = old_text[0].isupper() and (mention.start() == 0 or not old_text[:2].isupper() or mention["article"])
    return text[0].upper() + text[1:] if is_capital else text
