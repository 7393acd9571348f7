"""Varied JSON schemas. All are bounded, since a random model never chooses to end a value."""


def record(*optional, **properties):
    required = [name for name in properties if name not in optional]
    closed = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def array(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def integer(least, most, **more):
    return {"type": "integer", "minimum": least, "maximum": most, **more}


BOOLEAN, NULL, DIGIT = {"type": "boolean"}, {"type": "null"}, integer(0, 9)
WORD = {"type": "string", "maxLength": 6}
POINT = record(x=DIGIT, y=DIGIT)
SCHEMAS = [
    BOOLEAN,
    NULL,
    WORD,
    integer(-500, -20),
    integer(1, 100, multipleOf=7),
    {"type": "integer", "exclusiveMinimum": 3, "exclusiveMaximum": 6},
    {"type": "string", "minLength": 4, "maxLength": 4},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"type": "string", "format": "uuid"},
    {"type": ["boolean", "null"]},
    {"enum": ["red", 'a "quoted" \\ word', "日本語", "😀"]},
    {"enum": [1.5, None, [1, 2], {"a": True}]},
    {"const": {"line\nbreak": ["<|im_end|>"]}},
    {"anyOf": [DIGIT, WORD, NULL]},
    {"oneOf": [BOOLEAN, POINT]},
    {"allOf": [integer(0, 50), integer(40, 90)]},
    array(BOOLEAN, 5, 8),
    array(WORD, 0, 2),
    array(array(DIGIT, 2, 2), 2, 3),
    array(POINT, 3, 4),
    array({"anyOf": [NULL, {"enum": ["on", "off"]}]}, 1, 6),
    {"type": "array", "prefixItems": [DIGIT, WORD, BOOLEAN], "items": False, "minItems": 3},
    record(),
    record(name=WORD, age=integer(0, 120)),
    record("b", "c", a=BOOLEAN, b=DIGIT, c=NULL),
    record(outer=record(middle=record(inner=BOOLEAN))),
    record(tags=array({"enum": ["x", "y"]}), at=POINT),
    record(**{"a key": BOOLEAN, "é/~": DIGIT}),
    record(start={"$ref": "#/$defs/p"}, end={"$ref": "#/$defs/p"}) | {"$defs": {"p": POINT}},
    {"anyOf": [record(kind={"const": "dot"}), record(kind={"const": "ring"}, radius=DIGIT)]},
    record("a", "b", "c", a=NULL, b=NULL, c=DIGIT),
]
