"""Recognizing from an English sentence that a person drives, rides or is a passenger."""

import re

PERSON_NOUNS = ("person", "man", "woman", "child")
"""The nouns that name a pedestrian only if that person is not in or on a vehicle."""

_TWO_WHEELER = "(?:e-bike|bicycle|bike|tricycle|motorbike|motorcycle|scooter|moped|horse)s?"
_ENCLOSED_VEHICLE = "(?:car|vehicle|taxi|van|suv|truck|lorry|lorrie|bus|buse|tram)s?"
_DETERMINER = r"(?:(?:an?|the|his|her|their|another) )?(?:(?!of |by |near |beside |behind |to |front )\w+[ -]){0,2}"
_VEHICLE_END = r"\b(?!['\u2019]| (?:lane|park|path|stop|station|shelter)s?\b)"
_AUXILIARIES = r"(?:,? (?:who|is|are|was|were|has|have|had|been|keeps?|does|do|did|not|also|still|then|\w+ly))*"
_ROAD_USER = re.compile(
    rf"\b(?:{_TWO_WHEELER}|{_ENCLOSED_VEHICLE}|(?:wo)?m[ae]n|people|child(?:ren)?"
    r"|(?:person|pedestrian|\w*cyclist|driver|rider)s?)\b",
    re.I,
)
_CLAUSE_BOUNDARY = re.compile(r"[,;.]|\b(?:and|but|when|while|because|as|after|before|so|if|resulting)\b", re.I)
_OCCUPANT_PREFIX = re.compile(
    rf"\b(?:(?:driven|ridden) by|(?:{_TWO_WHEELER}|{_ENCLOSED_VEHICLE}|cyclists?) (?:carrying|carries))"
    r"(?: \w+){0,2} $",
    re.I,
)
_OCCUPANT_PHRASES = (
    "driving|riding|cycling|biking|pedall?ing|steering|aboard|on board|(?:at|behind) the (?:steering )?wheel",
    rf"(?:on|on the back of) {_DETERMINER}(?:{_TWO_WHEELER}|bus|tram){_VEHICLE_END}",
    rf"(?:in|inside|in the back of) {_DETERMINER}(?:{_ENCLOSED_VEHICLE}{_VEHICLE_END}|(?:driver's )?seat)",
)
_OCCUPANT_VERBS = (
    "drives?|drove|rides?|rode|cycle[sd]?|pedals?|steers?|brakes?|overtakes?|reverses?|parks?|speeds|speeding",
    rf"changes? lanes?|opens? {_DETERMINER}{_ENCLOSED_VEHICLE} door",
    rf"loses? control of {_DETERMINER}(?:{_TWO_WHEELER}|{_ENCLOSED_VEHICLE})",
    rf"(?:falls?|fell|thrown) (?:off|from) {_DETERMINER}{_TWO_WHEELER}",
)
_OCCUPANT_MODIFIER = re.compile(
    rf"{_AUXILIARIES} (?:(?:sits?|sitting|seated|travell?ing) )?(?:{'|'.join(_OCCUPANT_PHRASES)})\b"
    rf"|,? who{_AUXILIARIES} (?:{'|'.join(_OCCUPANT_VERBS)})\b"
    r"|(?:(?:,? who)? (?:is|are|was|were)(?: an?| the)?)? (?:driver|rider|passenger)s?\b",
    re.I,
)
_OTHER_WORDS = rf"(?: (?!{_ROAD_USER.pattern})\w+){{1,6}}"
_OCCUPANT_PREDICATE = re.compile(
    rf"(?: (?:in|with)(?: (?!{_ROAD_USER.pattern})\w+){{1,3}}|{_OTHER_WORDS} and"
    rf"| and (?:an? )?(?:{'|'.join(PERSON_NOUNS)}))?"
    rf"{_AUXILIARIES} (?:{'|'.join(_OCCUPANT_VERBS)}|(?:in \w+ )?driving|riding)\b"
    r"|(?: (?!and |hit|driver|rider)\w+){0,8}"
    r" (?:when|while) (?:\w+ or )?(?:driving|riding|reversing|overtaking|chang\w+ lanes)",
    re.I,
)


def is_occupant(before: str, after: str) -> bool:
    """Return whether the person named between the texts `before` and `after` is in or on a vehicle."""
    before, after = (re.sub(r"\s+", " ", text) for text in (before, after))
    if _OCCUPANT_PREFIX.search(before) or _OCCUPANT_MODIFIER.match(after):
        return True
    # In "the car that hit the man drives away", the man is not the subject of the verb.
    is_subject = not _ROAD_USER.search(_CLAUSE_BOUNDARY.split(before)[-1])
    return is_subject and bool(_OCCUPANT_PREDICATE.match(after))
