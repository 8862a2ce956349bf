"""Finding the answer in free text. No answer is better than a wrong one."""

import pytest
from helpers import use

import manyways as mw


def extracted(extract, cases):
    """Each text with the answer that `Chat` finds in it."""
    use(list(cases))
    chat = mw.Chat(extract=extract)
    return {text: chat.sync("Q").answer for text in cases}


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(
            {
                "The answer is 3 3/4 cups.": 3.75,
                "She needs 2 1/2 hours.": 2.5,
                "Add 1½ cups.": 1.5,
                "The answer is -1 1/4.": -1.25,
                "Answer: 3 and 3/4": 3.75,
                "The answer is 3 / 4.": 0.75,
                "The answer is negative 5.": -5,
                "It falls to \u20135 degrees.": -5,
                "The answer is 1.5 \u00d7 10^3.": 1500,
                r"So it is $6 \times 10^{-2}$ m.": 0.06,
                "The area is 48 m^2.": 48,
                r"It turns $90^\circ$.": 90,
                "The answer is 5km": 5,
                "It is 5 milliliters.": 5,
                "The answer is minus 5.": -5,
                "The balance is -€5.": -5,
                r"\boxed{\mathbf{12} \text{ cm}^2}": 12,
            },
            id="a number is read whole",
        ),
        pytest.param(
            dict.fromkeys(
                [
                    "The answer is 2^10.",
                    "That makes 10².",
                    "The answer is 2.5 million.",
                    "The answer is 3 and a half.",
                    "They meet at 3:45.",
                    "It was on 2024-01-05.",
                    "Use version 1.2.3",
                    r"The side is $3\sqrt{2}$.",
                    "The side is √2.",
                    "The side is 3√2.",
                    "The area is 4π.",
                    r"It is $\frac{\pi}{4}$.",
                    r"The answer is $2\frac{1}{3}$.",
                    "The answer is 5-7.",
                    "The answer is 3 or 4.",
                    "It earns $40k.",
                    "The answer is 1/0.",
                    "9" * 5000,
                    "10-3",
                    "It takes 5\u20137 days.",
                    "It takes 5 to 7 days.",
                    "The mass is 5 ± 0.2",
                    "The answer is 10**3",
                    "The answer is 3 hours 20 minutes.",
                    "The answer is between 3 and 5.",
                    "The answer is 1, 2, 3",
                    "The answer is not 5.",
                    "The answer is 2x",
                    "Answer: log(5)",
                    r"The answer is $0.\overline{3}$.",
                    r"\boxed{12\text{ million}}",
                    "Revenue was $3bn.",
                    "The total is ₹3 lakh.",
                    "Son 2 millones.",
                ]
            ),
            id="a part of a number is no answer",
        ),
        pytest.param(
            {
                "Die Fahrkarte kostet 7,50 Euro.": 7.5,
                "Il reste 0,125 litre.": 0.125,
                "Das macht 1.234,56 €.": 1234.56,
                "Son 1.200.000 personas.": 1_200_000,
                "Cela fait 12\u202f500 habitants.": 12_500,
                "It costs CHF 1'250.50 in all.": 1250.5,
                "The total is 1,20,000 rupees.": 120_000,
                "The point is (3,4).": None,
                "Das macht 1.200 Euro.": None,
                "Das macht 1.200.000 Euro.": 1_200_000,
                "Il y en a 12 500.": None,
            },
            id="other countries' separators",
        ),
        pytest.param(
            {
                "每箱12个\uff0c共4箱。\n12 \u00d7 4\uff0c所以一共有48个。": 48,
                "3人で分けると、答えは16個です。": 16,
                "2 상자이므로 모두24개입니다.": 24,
                "มี 3 กล่อง รวมเป็น36ชิ้น": 36,
                "合計は\uff13\uff0e\uff15です。": 3.5,
                "答案是48\uff0c因为有4箱。": 48,
                "الناتج \u0663\u066b\u0665": 3.5,
                "一共有3万5千个。": None,
                "Take 2 of H2O.": 2,
            },
            id="scripts without spaces",
        ),
        pytest.param(
            {
                "The answer is 12 because 6+6=12 and 12+1=13": 12,
                "The answer is 12. The answer is right, as step 2 shows.": 12,
                "Die Antwort ist 12, weil es 3 Kisten sind.": 12,
                "La respuesta es 12, porque hay 3 cajas.": 12,
                '{"answer": 12, "confidence": 0.9}': 12,
                "<answer>12</answer> in 3 steps": 12,
                "Answer: She sells 16 - 10 = 6 eggs. She makes 6 * 2 = $12.": 12,
                "#### 1. Add\n5 + 7\n#### 2. Result\nIt is 12": 12,
            },
            id="the stated answer beats other numbers",
        ),
    ],
)
def test_numbers(cases):
    assert extracted("number", cases) == cases


def test_choices():
    cases = {
        "ANSWER: B and D": None,
        "Answer: A, C": None,
        "The answer is (B) or (C).": None,
        "Answer: **B**/**D**": None,
        "Answer: B) Paris and D) Rome": None,
        r"\boxed{(B), (D)}": None,
        "Both (B) and (D) hold.": None,
        "(A) is tempting.\nANSWER: BD": None,
        "The answer is B. No, the answer is none of these.": None,
        "The answer is not (A).": None,
        "The answer is vitamin C.": None,
        "A) is too small.\nB) is too large.": None,
        "(A) is tempting.\nAnswer: c": "C",
        "(A) is tempting, but the answer is clearly D.": "D",
        "The answer is A. Wait. Final answer:\n\n**C**": "C",
        "The answer is B. This answer is better than (A).": "B",
        "The answer is B, and I am sure.": "B",
        "The answer is (B), not (A).": "B",
        "The answer is A because it is large.": "A",
        "The correct option is C.": "C",
        "Answer: B; D": None,
        "Answer: B D": None,
        "Answer: B (or possibly D)": None,
        "Answer: (b) and (d)": None,
        "Antwort: B und D": None,
        "答案是B和D": None,
        "The answer is C++.": None,
        "The answer is D-glucose.": None,
        "Not (A).": None,
        "Option (A) fails.": None,
        "(A) is wrong, so I pick C.": "C",
        "(A) es falsa. La respuesta es C.": "C",
        "The answer is C. A common wrong answer is B.": "C",
        "Answer: (C) vitamin D": "C",
        "答案是C选项": "C",
        '{"answer": "C"}': "C",
    }
    assert extracted("choice", cases) == cases


def test_code_holds_the_function_and_not_its_example():
    def reply(*blocks):
        return "\nThen:\n".join(f"```{language}\n{code}\n```" for language, code in blocks)

    add = "def add(a, b):\n    return a + b"
    draft = "def add(a, b):\n    return a - b"
    twice = "def twice(a):\n    return add(a, a)"
    arrow = "const add = (a, b) => a + b;"
    in_c = "int add(int a, int b) {\n  return a + b;\n}"
    stack = "class Stack:\n    pass"
    cases = {
        reply(("python", add), ("python", "print(add(1, 2))")): add,
        reply(("python", add), ("python", ">>> add(1, 2)\n3"), ("", "3")): add,
        reply(("python", add), ("bash", "python main.py")): add,
        reply(("python", draft), ("python", add), ("python", "assert add(1, 1) == 2")): add,
        reply(("python", stack), ("python", "s = Stack()")): stack,
        reply(("js", arrow), ("js", "const sum = add(1, 2);")): arrow,
        reply(("c", in_c), ("c", "if (ok) {\n  add(1, 2);\n}")): in_c,
        reply(("python", draft), ("python", add), ("python", twice)): f"{add}\n\n{twice}",
        reply(("python", add), ("python", "print(1 + 2)")): "print(1 + 2)",
        reply(("bash", "ls"), ("", "a.txt")): "ls",
        reply(("python", add), ("json", '{"a": 1}')): add,
        reply(("python title=a.py", add), ("text title=out", "f(3)")): add,
        reply(("python", add), ("python", "# Output: 3")): add,
        reply(("python", "import math"), ("python", add)): f"import math\n\n{add}",
        reply(("go", "func (s S) Add() {}"), ("go", "s.Add()")): "func (s S) Add() {}",
        reply(("sql", "SELECT 1"), ("csv", "1")): "SELECT 1",
    }
    assert extracted("code", cases) == cases
