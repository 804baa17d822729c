"""Generates the built-in labelled sentences from a small model-written grammar.

Stored digests depend on the order of the random draws and on the sequence types in each `Sentence`.
"""

import random

from t5peek.common.arguments import check_choice
from t5peek.data.treebanks.sentences import Sentence

GRAMMARS = ("topical", "independent")
_SENTENCE_COUNT = 150
_PROPERTIES = ("pos", "fine_pos", "dependency", "entity", "phrase_start", "phrase_end")
# By word class: the universal tag, the Penn tag, the entity type and the words.
_LEXICON = {
    "determiner": ("DET", "DT", "O", "the the the one this that every"),
    "adjective": ("ADJ", "JJ", "O", "old young new small large famous local good quiet"),
    "agent": ("NOUN", "NN", "O", "teacher doctor farmer student driver artist manager child"),
    "singular": ("NOUN", "NN", "O", "book letter house car picture report song ticket garden"),
    "plural": ("NOUN", "NNS", "O", "books letters houses cars pictures songs flowers tickets"),
    "pronoun": ("PRON", "PRP", "O", "he she"),
    "person": ("PROPN", "NNP", "PER", "Hamlet Juliet Romeo Alice Cinderella Hercules"),
    "location": ("PROPN", "NNP", "LOC", "London Paris Rome Berlin Tokyo Canada India Spain"),
    "past": ("VERB", "VBD", "O", "bought found sold saw wanted made lost needed"),
    "present": ("VERB", "VBZ", "O", "buys finds sells sees wants makes likes needs"),
    "preposition": ("ADP", "IN", "O", "in in near outside"),
    "adverb": ("ADV", "RB", "O", "often never always sometimes also"),
    "period": ("PUNCT", ".", "O", "."),
}
# Each alternative lists its words as class/dependency. An alternative of two or more words is a phrase.
_SUBJECTS = ("determiner/det agent/nsubj", "determiner/det adjective/amod agent/nsubj", "pronoun/nsubj", "person/nsubj")
_ADVERBS = ("adverb/advmod", "", "")
_VERBS = ("past/root", "present/root")
_OBJECTS = (
    "determiner/det singular/obj",
    "determiner/det adjective/amod singular/obj",
    "plural/obj",
    "adjective/amod plural/obj",
)
_LOCATIONS = ("preposition/case location/obl", "preposition/case location/obl", "")

# Words that co-occur, so that a masked one is predictable. They replace those of `_LEXICON` for one sentence.
_TOPIC_WORD_CLASSES = ("agent", "past", "present", "adjective", "singular", "plural")
_TOPICS = (
    "author wrote writes famous book books",
    "singer sang sings popular song songs",
    "farmer grew grows local crop crops",
    "driver drove drives new car cars",
    "child played plays little game games",
    "student asked asks good question questions",
    "builder built builds new house houses",
    "photographer took takes great picture pictures",
    "teacher told tells old story stories",
    "team won wins big match matches",
)


def generate_demo_sentences(grammar: str) -> list[Sentence]:
    """Returns the built-in sentences, which are the same in every call.

    Args:
        grammar: "topical" draws the words of a sentence from one topic. "independent" draws each word separately,
            which makes masked words too unpredictable for a conclusive result.
    """
    check_choice("grammar", grammar, GRAMMARS)
    rng = random.Random(0)
    return [_generate_sentence(rng, grammar, f"Sentence {index + 1}") for index in range(_SENTENCE_COUNT)]


def _generate_sentence(rng: random.Random, grammar: str, origin: str) -> Sentence:
    topic_words = {}
    if grammar == "topical":
        topic_words = dict(zip(_TOPIC_WORD_CLASSES, rng.choice(_TOPICS).split(), strict=True))
        topic_words |= {"determiner": "the", "preposition": "in"}
    constituents = [rng.choice(choices).split() for choices in (_SUBJECTS, _ADVERBS, _VERBS, _OBJECTS, _LOCATIONS)]
    has_location = bool(constituents[-1])
    words = []
    label_rows = []
    for constituent in [*constituents, ["period/punct"]]:
        is_phrase = len(constituent) > 1
        for symbol in constituent:
            word_class, dependency = symbol.split("/")
            *tags, entity, choices = _LEXICON[word_class]
            words.append(rng.choice(topic_words.get(word_class, choices).split()))
            # The verb phrase starts at the verb, and ends at the location or else at the object.
            is_start = (is_phrase and symbol == constituent[0]) or dependency == "root"
            is_end = (is_phrase and symbol == constituent[-1]) or (dependency == "obj" and not has_location)
            label_rows.append((*tags, dependency, entity, "yes" if is_start else "no", "yes" if is_end else "no"))
    words[0] = words[0].capitalize()
    label_columns = zip(*label_rows, strict=True)
    return Sentence(words, dict(zip(_PROPERTIES, label_columns, strict=True)), origin)
