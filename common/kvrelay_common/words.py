"""Words that are one token each, after a space, in most vocabularies and in the synthetic models'."""

_TEXT = """
time year people way day man thing woman life child world school state family student group country problem hand
part place case week company system program question work night point home water room mother area money story fact
month lot right study book eye job word business issue side kind head house service friend father power hour game
line end member law car city name team minute idea body back parent face level office door health person art war
history party result change morning reason girl moment air teacher force light river stone road tree
"""
COMMON_WORDS = tuple(_TEXT.split())
