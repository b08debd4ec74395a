"""The interpreter against Python's jinja2, set up by Transformers."""

import itertools
import random

import jinja2
import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

pytestmark = [pytest.mark.sanitized, pytest.mark.filterwarnings("ignore:invalid escape sequence")]

VARIABLES = {
    "s": "  Héllo, wörld 🌍\n",
    "n": 7,
    "f": 2.5,
    "nothing": None,
    "numbers": [3, 1, 2],
    "words": ["b", "A", "a", "C"],
    "d": {"z": 1, "a": [1, 2.0, None, True], "items": "x", "é": 'a < b & "é"\t\x00\x7f\u2028🌍\''},
    "people": [{"name": "Bo", "age": 30}, {"name": "al", "age": 25, "pet": {"kind": "cat"}}, {"name": "Cy", "age": 30}],
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8 ;; 7 // 2 ;; -7 // 2 ;; -7 % 3 ;; 7 % -3 ;; 7.5 // 2 ;; -7.5 % 2 ;; 2 ** 10 ;; 2 ** -1 ;; 2 ** 3 ** 2
-n ** 2 ;; - - n ;; +n ;; 1_000 + 0x1f + 0b11 + 0o17 ;; 1e3 ;; 1.5e-7 ;; 1e16 ;; 0.1 + 0.2 ;; true + true ;; 10 / 5
1 < 2 < 3 ;; 3 > 2 > 2 ;; 1 == 1.0 ;; true == 1 ;; 'a' < 'b' ;; [1, 2] < [1, 3] ;; (1, 2) == [1, 2] ;; d == d.copy()
n and s ;; 0 or '' or none ;; not n == 3 ;; 1 if nothing ;; 1 if nothing else 2 if n else 3 ;; missing or 'x'
'ö' in s ;; 'z' in d ;; 2 not in numbers ;; 1 in missing ;; 'a' ~ 1 ~ none ~ missing ~ [1] ;; 'a' + 'b' ~ 1 * 2
'ab' * 3 ;; 2 * [1] ;; [1] + [2] ;; 'a' 'b' "c" ;; '\n\t\\\'\x41\u00e9\U0001f30d\101\d' ;; () ;; (1,) ;; 1, 2
d ;; [d, s, f] ;; {'a': {'b': 1}} ;; {1: 2, 1.0: 3} ;; ["it's", 'a"b', '\'"'] ;; [missing] ;; missing ;; nothing
d.z ;; d['items'] ;; d.items() | list ;; d.a.1 ;; d.a[-1] ;; d.a[9] ;; d.nope ;; d.keys() | list ;; d.values() | list
d.get('z') ;; d.get('q') ;; d.get('q', 5) ;; nothing.x ;; nothing[0] ;; n.x ;; people.1.pet.kind ;; d[1]
s[3] ;; s[-2] ;; s[2:7] ;; s[::-1] ;; s[-5:] ;; s[5:2] ;; numbers[1:] ;; numbers[::-2] ;; numbers[:-9] ;; (1, 2, 3)[1:]
s.strip() ;; s.lstrip() ;; s.rstrip('\n🌍 ') ;; '\u00a0a\u3000'.strip() ;; s.upper() ;; s.lower() ;; 'straße'.upper()
"it's a-b c".title() ;; "it's a-b (c" | title ;; 'hELLO'.capitalize() ;; 'aB'.islower() ;; 'A1'.isupper()
'1'.islower()
s.split() ;; s.split(',') ;; s.split(none, 1) ;; s.rsplit(none, 1) ;; 'a,,b,'.split(',') ;; 'a,b,c'.rsplit(',', 1)
''.split() ;; ''.split(',') ;; 'a b c'.split(' ', maxsplit=1) ;; 'a\r\nb\n\nc\x0c'.splitlines()
'a\nb'.splitlines(true)
s.startswith('  H') ;; s.endswith(('x', '\n')) ;; s.startswith('H', 2) ;; s.find('w') ;; s.rfind('l') ;; s.find('q')
s.find('l', 6) ;; s.index('ö') ;; s.count('l') ;; 'aaa'.count('aa') ;; 'ab'.count('') ;; s.replace('l', 'L', 2)
'ab'.replace('', '-') ;; 'a=b=c'.partition('=') ;; 'a=b=c'.rpartition('=') ;; 'a'.partition('=') ;; 'a'.rpartition('=')
'-'.join(words) ;; 'ab'.removeprefix('a') ;; 'ab'.removesuffix('b') ;; '12'.isdigit() ;; ''.isalpha() ;; 'é1'.isalnum()
' \n'.isspace() ;; 'a'.center(4, '*') ;; 'ab'.center(5) ;; 'a'.ljust(3) ;; 'a'.rjust(3, '0') ;; '-5'.zfill(4)
'%s and %d%%' % ('a', 3) ;; '%5.2f|%-4s|%04d|%x|%r' % (f, 'a', -3, 255, 'q') ;; '%(z)s' % d ;; '%s' % [numbers]
'%s-%s' | format(1, 'b') ;; '{} {{}} {}'.format(1, 'b') ;; '{1}{0}{k}'.format('a', 'b', k=none)
'{:>5}|{:*^6}|{:.2f}|{!r}|{:03d}'.format('a', 'b', f, 'c', 5) ;; numbers.index(2) ;; numbers.count(1)
d | tojson ;; d | tojson(indent=2) ;; d | tojson(ensure_ascii=true) ;; d | tojson(separators=(',', ':'), sort_keys=true)
[[], {}] | tojson(indent=4) ;; {1: 2, none: 3} | tojson ;; [1] | tojson(indent=0) ;; d | tojson(true) ;; 1e-7 | tojson
missing | default('x') ;; nothing | default('x') ;; '' | d('x', true) ;; missing | default ;; s | length
missing | length
s | trim ;; nothing | trim ;; 'xax' | trim('x') ;; n | string ;; s | upper ;; s | capitalize ;; s | wordcount
n | replace(7, 8)
'a\n\nb\n' | indent ;; 'a\n\nb' | indent(2, true, true) ;; 'a\nb' | indent('> ') ;; 'a' | center(5)
'foo bar baz qux' | truncate(9) ;; 'foo bar baz qux' | truncate(9, true) ;; 'foo bar baz qux' | truncate(11)
'42' | int ;; ' 4.7 ' | int ;; 'x' | int(3) ;; 'ff' | int(base=16) ;; f | int ;; nothing | int ;; '1.5' | float
n | float
f | round ;; 2.675 | round(2) ;; 2.1 | round(0, 'ceil') ;; n | round ;; -f | abs ;; -3 | abs
d['é'] | e ;; '<' + '<' | safe + '<' ;; '<' ~ '<' | safe ;; '<' | safe | e ;; d | attr('z')
numbers | first ;; numbers | last ;; [] | first ;; s | first ;; d | list ;; 'ab' | list ;; numbers | reverse | list
s | reverse ;; numbers | sort ;; words | sort ;; words | sort(true, true)
people | sort(attribute='age', reverse=true)
d | dictsort ;; {'a': 2, 'b': 1} | dictsort(by='value') ;; d | items | list ;; missing | items | list
words | unique | list
numbers | sum ;; people | sum('age', 1) ;; numbers | min ;; words | max ;; people | max(attribute='age') ;; [] | max
numbers | join ;; people | join(', ', 'name')
people | map(attribute='pet', default='-') | list ;; words | map('upper') | map('replace', 'A', '_') | join
numbers | select('odd') | list ;; numbers | reject('>', 1) | list ;; [0, 1, ''] | select | list
nothing | select | list
people | selectattr('pet') | list ;; people | rejectattr('age', 'equalto', 30) | first ;; range(5) | batch(2, 0) | list
people | selectattr('name', 'in', ['Bo']) | list ;; 'yes' if [] | select else 'no' ;; range(5, 0, -2) | list
dict(a=1, **{'b': 2}) ;; dict([(1, 2)]) ;; range(*[1, 3]) | list ;; namespace(a=1).a ;; strftime_now('%Y') | length
n is divisibleby 7 ;; n is not even ;; n is in [7] ;; nothing is sameas none ;; 1 is sameas true ;; n is ge(7)
'a' is lower
'trim' is filter ;; 'odd' is test ;; d.items is defined ;; numbers['count'] is defined ;; n is number and n is integer
"""

TEMPLATES = [
    "a\n  {% if n %}\n  b\n  {% endif %}\nc\n",
    "a  {%- if n -%}  b  {%- endif -%}  c\n\n",
    "  {%+ if n +%}\nb{% endif %} {{ 1 }}\n {{- 2 -}} \n3",
    "a\n \t{# note #}\nb {#- note -#} c {# {{ #} d{#+ e +#}\n",
    "{{ 1 }}  {% if n %}a{% endif %}  {% if n %}b{% endif %}\n  {% if n %}c{% endif %}",
    "a\r\nb\r{{ 'c\r\nd' }}\r\n",
    "{% raw %}\n{{ x }}{% if %}\n  {% endraw %}\nb{%- raw -%} c {%- endraw %}",
    "{{ {'a': {'b': 1}}}}{{ '}}' }} { } {{ '%}' }}",
    "{% if n < 3 %}a{% elif n < 5 %}b{% elif n < 9 %}c{% else %}d{% endif %}",
    "{% for x in numbers %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last,"
    " loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b'), loop.depth] }}{% endfor %}",
    "{% for x in numbers if x > 1 %}{{ loop.index }}/{{ loop.length }}{% endfor %}",
    "{% for x in missing %}a{% else %}b{% endfor %}{% for x in 'é🌍' %}{{ x }},{% endfor %}",
    "{% for x in numbers %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for x in numbers %}{% break %}{% else %}else{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }};{% endfor %}{% for (a, b), c in [((1, 2), 3)] %}{{ b }}{% endfor %}",
    "{% for p in people | sort(attribute='age') %}{{ loop.changed(p.age) }}{% endfor %}",
    "{% for x in [1, [2, [3]]] recursive %}{{ loop(x) if x is iterable else x * loop.depth }}{% endfor %}",
    "{% for a in numbers %}{% for b in words %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set x = 1 %}{% for i in numbers %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% if n %}{% set x = 1 %}{% endif %}{{ x }}{% set a, b = 1, 2 %}{{ b }}{% set n = n + 1 %}{{ n }}",
    "{% set ns = namespace(t=0) %}{% for i in numbers %}{% set ns.t = ns.t + i %}{% endfor %}{{ ns.t }}{{ ns['t'] }}",
    "{% set x %} a{{ n }} {% endset %}[{{ x }}]{% set y | trim | upper %} b {% endset %}[{{ y }}]",
    "{% filter upper | replace('A', 'b') %}a{{ s }}{% endfilter %}",
    "{% with a = 1, n = n + 1 %}{{ a }}{{ n }}{% endwith %}{{ a }}{{ n }}",
    "{% macro m(a, b=a + 1, c=none) %}{{ [a, b, c] }}{% endmacro %}{{ m(1) }}{{ m(1, c=3) }}{{ m(b=1) | length }}",
    "{% macro m(k) %}{{ k }}{% if k %}{{ m(k - 1) }}{% endif %}{% endmacro %}{{ m(20) }}",
    "{% macro a() %}{{ b() }}{{ x }}{{ i }}{% endmacro %}{% macro b() %}b{% endmacro %}{% set x = 1 %}"
    "{% for i in numbers %}{{ a() }}{% endfor %}",
    "{% macro m(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, 2, 3, 4, 5, 6, 7, k=4) }}",
    "{% macro m() %}<{{ caller(1) }}>{% endmacro %}{% call(v) m() %}{{ v }}{{ n }}{% endcall %}",
    "{% generation %}a{{ n }}{% set n = 1 %}{% endgeneration %}{{ n }}",
    "{% set ns = namespace(t='x' * 5000) %}{% set a = ns.t + 'a' %}{% set b = a + 'b' %}{% set c = a + 'c' %}"
    "{{ a[-2:] }}{{ b[-2:] }}{{ c[-2:] }}",
]

MISTAKES = r"""
{{ missing.x }} ;; {{ missing + 1 }} ;; {{ 'a' + 1 }} ;; {{ 'a' + nothing }} ;; {{ 1 / 0 }} ;; {{ 1 < 'a' }}
{{ n() }}
{{ 1 in nothing }} ;; {{ 1 in 'a' }} ;; {{ nothing | length }} ;; {{ missing | tojson }} ;; {{ n | nope }}
{{ n is nope }}
{{ numbers.append(1) }} ;; {{ d.update({}) }} ;; {{ s.split('') }} ;; {{ s.index('q') }} ;; {{ '%s %s' % 1 }}
{{ s.strip(1, 2) }} ;; {{ s.replace('a') }} ;; {{ range(1000000) }} ;; {{ raise_exception('no') }} ;; {{ numbers[::0] }}
{% for x in nothing %}{% endfor %} ;; {% set a, b = numbers %} ;; {% set d.z = 1 %} ;; {% break %} ;; {% include 'x' %}
{{ ;; {{ 1 ;; {{ 'a }} ;; {{ 1 + }} ;; {{ (1 }} ;; {{ 1 2 }} ;; {{ $ }} ;; {# a ;; {% if n %} ;; {% endif %} ;; {% %}
{% if n %}{% endfor %} ;; {% raw %}a ;; {% for in x %}{% endfor %} ;; {{ '\xZ' }} ;; {{ [1] | join(1, 2, 3) }}
"""

OPERANDS = ["missing", "none", "true", "0", "-3", "2.5", "''", "'ab'", "[]", "[1, 'a']", "{}", "{'a': 1}"]
OPERATORS = ["+", "-", "*", "/", "//", "~", "==", "!=", "<", ">=", "and", "or"]
TESTS = "defined undefined none boolean true false integer float number string mapping sequence iterable"
FILTERS = "string trim length list first last int float tojson join upper default(1,true) sort reverse|list"


def cases(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(" ;; ")]


def reference(source):
    """None if Python refuses it."""
    try:
        return _compile_jinja_template(source).render(**VARIABLES)
    except (jinja2.TemplateError, ArithmeticError, TypeError, ValueError, SyntaxError):
        return None


def disagreements(driver, sources):
    results = ((s, driver("jinja", source=s, variables=VARIABLES).get("text"), reference(s)) for s in sources)
    return [result for result in results if result[1] != result[2]]


@pytest.mark.parametrize(
    "sources", [["{{ " + e + " }}" for e in cases(EXPRESSIONS)], TEMPLATES], ids=["values", "tags"]
)
def test_output_equals_pythons(driver, sources):
    assert [source for source in sources if reference(source) is None] == []
    assert disagreements(driver, sources) == []


def test_what_python_refuses_is_refused(driver):
    assert [source for source in cases(MISTAKES) if reference(source) is not None] == []
    assert disagreements(driver, cases(MISTAKES)) == []


def test_every_type_under_every_operation(driver):
    binary = [f"({a}) {operator} ({b})" for a, operator, b in itertools.product(OPERANDS, OPERATORS, OPERANDS)]
    tested = [f"({a}) is {test}" for a, test in itertools.product(OPERANDS, TESTS.split())]
    filtered = [f"({a}) | {name}" for a, name in itertools.product(OPERANDS, FILTERS.split())]
    assert disagreements(driver, ["{{ " + e + " }}" for e in binary + tested + filtered]) == []


def test_every_slice(driver):
    bounds = ["", "-9", "-2", "0", "1", "3", "9"]
    slices = [":".join(parts) for parts in itertools.product(bounds, bounds, ["", "2", "-1", "-9"])]
    assert disagreements(driver, ["{{ 'aé🌍d'[" + s + "] }}{{ words[" + s + "] }}" for s in slices]) == []


def test_random_white_space_control(driver):
    choose = random.Random(0).choice

    def piece():
        before, after = choose(["", "-", "+"]), choose(["", "-", "+"])
        tags = ["{%" + before + " set x = 1 " + after + "%}", "{#" + before + " c " + after + "#}"]
        return choose([*tags, "{{" + before + " 1 " + after.strip("+") + "}}", " ", "\t", "\n", "\n", "a"])

    assert disagreements(driver, ["".join(piece() for _ in range(10)) for _ in range(500)]) == []
