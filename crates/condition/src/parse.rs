//! From sqlparser's tree to ours.

use std::{collections::HashMap, panic::resume_unwind, thread};

use forebay_plan::{Error, Result, human_bytes};
use sqlparser::{
    ast::{
        self, BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident,
        InTarget, UnaryOperator, Value,
    },
    parser::{Parser, ParserError},
    tokenizer::{Token, TokenWithSpan},
};

use crate::{
    like::Pattern,
    mistake::{Location, Mistake, excerpt},
    scalar::{Arithmetic, Comparison, Literal},
    set::Set,
    tokens::{ConditionDialect, tokenize, too_deep, unexpected, unfinished},
    tree::{FUNCTIONS, MAX_DEPTH, Node, Operation, Tree},
};

const MAX_TEXT_BYTES: usize = 1 << 20;
/// sqlparser's frames are very large in a debug build. Only the pages that it uses cost memory.
const PARSER_STACK_BYTES: usize = 64 << 20;

/// Parses on a thread of its own, so that the size of the caller's stack does not matter.
pub(crate) fn parse(text: &str) -> Result<Tree> {
    if text.len() > MAX_TEXT_BYTES {
        let limit = human_bytes(MAX_TEXT_BYTES as u64);
        return Err(Error::pipeline(format!(
            "the condition is over {limit} long; filter with a Python function instead"
        )));
    }
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(PARSER_STACK_BYTES);
        let parsing = builder.spawn_scoped(scope, || parse_here(text)).map_err(|error| {
            Error::unavailable(format!("cannot start a thread to parse the condition: {error}"))
                .caused_by(error)
        })?;
        let parsed = parsing.join().unwrap_or_else(|panic| resume_unwind(panic));
        parsed.map_err(|mistake| mistake.into_error(text))
    })
}

fn parse_here(text: &str) -> Result<Tree, Mistake> {
    let tokens = tokenize(text)?;
    let mut parser = Parser::new(&ConditionDialect)
        // It counts a few levels more than our tree has.
        .with_recursion_limit(MAX_DEPTH + 8)
        .with_tokens_with_locations(tokens.clone());
    let expression = parser.parse_expr().map_err(|error| syntax_mistake(&error, &tokens))?;
    if parser.peek_token_ref().token != Token::EOF {
        return Err(unexpected(&tokens[..parser.index()], parser.peek_token_ref()));
    }
    let mut converter = Converter { fields: Vec::new(), indexes: HashMap::new(), depth: 0 };
    let root = converter.node(&expression)?;
    Ok(Tree { root, fields: converter.fields })
}

fn syntax_mistake(error: &ParserError, tokens: &[TokenWithSpan]) -> Mistake {
    let ParserError::ParserError(message) = error else { return too_deep(tokens[0].span.start) };
    // The parser tells the place only at the end of its message.
    match tokens.iter().position(|token| message.ends_with(&token.span.start.to_string())) {
        Some(index) => unexpected(&tokens[..index], &tokens[index]),
        None => unfinished(tokens),
    }
}

/// Where the first name or value of an expression is. Its own `span` would recurse too deeply.
fn location_of(mut expression: &Expr) -> Location {
    loop {
        expression = match expression {
            Expr::Identifier(name) => return name.span.start,
            Expr::Value(value) => return value.span.start,
            Expr::Function(call) => match function_name(call) {
                Some(name) => return name.span.start,
                None => return Location::new(1, 1),
            },
            Expr::Tuple(items) if !items.is_empty() => &items[0],
            Expr::BinaryOp { left: first, .. }
            | Expr::UnaryOp { expr: first, .. }
            | Expr::In { expr: first, .. }
            | Expr::Between { expr: first, .. }
            | Expr::Like { expr: first, .. }
            | Expr::ILike { expr: first, .. }
            | Expr::Nested(first)
            | Expr::IsNull(first)
            | Expr::IsNotNull(first)
            | Expr::IsTrue(first)
            | Expr::IsNotTrue(first)
            | Expr::IsFalse(first)
            | Expr::IsNotFalse(first) => first,
            _ => return Location::new(1, 1),
        }
    }
}

fn function_name(call: &ast::Function) -> Option<&Ident> {
    call.name.0.first()?.as_ident()
}

fn mistake(expression: &Expr, message: impl Into<String>) -> Mistake {
    Mistake::new(location_of(expression), message)
}

fn unsupported(expression: &Expr) -> Mistake {
    mistake(expression, "this kind of expression is not supported")
}

/// An operation and its operands.
type Parts = (Operation, Vec<Node>);

struct Converter {
    fields: Vec<String>,
    /// The index of each name in `fields`.
    indexes: HashMap<String, usize>,
    depth: usize,
}

impl Converter {
    fn node(&mut self, expression: &Expr) -> Result<Node, Mistake> {
        let location = location_of(expression);
        if self.depth > MAX_DEPTH {
            return Err(too_deep(location));
        }
        self.depth += 1;
        let (operation, operands) = self.parts(expression)?;
        self.depth -= 1;
        let node = Node { location, operation, operands };
        if is_negated(expression) {
            return Ok(Node { location, operation: Operation::Not, operands: vec![node] });
        }
        Ok(node)
    }

    fn apply(&mut self, operation: Operation, operands: &[&Expr]) -> Result<Parts, Mistake> {
        let operands = operands.iter().map(|operand| self.node(operand));
        Ok((operation, operands.collect::<Result<_, _>>()?))
    }

    /// The parts of an expression, without the `NOT` of `NOT IN` and the like.
    fn parts(&mut self, expression: &Expr) -> Result<Parts, Mistake> {
        if let Some(literal) = literal(expression)? {
            return Ok((Operation::Literal(literal), Vec::new()));
        }
        match expression {
            Expr::Identifier(name) => Ok((self.field(name), Vec::new())),
            Expr::Nested(inner) | Expr::UnaryOp { op: UnaryOperator::Plus, expr: inner } => {
                self.node(inner).map(|node| (node.operation, node.operands))
            }
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => self.apply(Operation::Not, &[expr]),
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => {
                self.apply(Operation::Negate, &[expr])
            }
            Expr::BinaryOp { op: op @ BinaryOperator::And, .. } => {
                self.apply(Operation::And, &chain(expression, op))
            }
            Expr::BinaryOp { op: op @ BinaryOperator::Or, .. } => {
                self.apply(Operation::Or, &chain(expression, op))
            }
            Expr::BinaryOp { left, op, right } => self.binary(left, op, right),
            Expr::IsNull(inner) | Expr::IsNotNull(inner) => self.apply(Operation::IsNull, &[inner]),
            Expr::IsTrue(inner) | Expr::IsNotTrue(inner) => {
                self.apply(Operation::Is(true), &[inner])
            }
            Expr::IsFalse(inner) | Expr::IsNotFalse(inner) => {
                self.apply(Operation::Is(false), &[inner])
            }
            Expr::Between { expr, low, high, .. } => {
                self.apply(Operation::Between, &[expr, low, high])
            }
            Expr::In { expr, target: InTarget::List(list), .. } => self.in_list(expr, list),
            Expr::Like { expr, pattern, escape_char, any: false, .. }
            | Expr::ILike { expr, pattern, escape_char, any: false, .. } => {
                let ignores_case = matches!(expression, Expr::ILike { .. });
                let pattern = like_pattern(pattern, escape_char.as_deref(), ignores_case)?;
                self.apply(Operation::Like(Box::new(pattern)), &[expr])
            }
            Expr::Function(call) => self.call(expression, call),
            _ => Err(unsupported(expression)),
        }
    }

    fn field(&mut self, name: &Ident) -> Operation {
        let index = *self.indexes.entry(name.value.clone()).or_insert_with(|| {
            self.fields.push(name.value.clone());
            self.fields.len() - 1
        });
        Operation::Field { index, is_double_quoted: name.quote_style == Some('"') }
    }

    fn binary(&mut self, left: &Expr, op: &BinaryOperator, right: &Expr) -> Result<Parts, Mistake> {
        let operation = binary_operation(op).ok_or_else(|| unsupported(left))?;
        if matches!(operation, Operation::Compare(_)) {
            if let Expr::BinaryOp { op, .. } = left
                && matches!(binary_operation(op), Some(Operation::Compare(_)))
            {
                return Err(mistake(left, "comparisons cannot be chained; use AND or BETWEEN"));
            }
            for side in [left, right] {
                if matches!(literal(side)?, Some(Literal::Null)) {
                    let message = "a comparison with NULL is never true; write IS NULL or IS NOT \
                                   NULL, or put a field of that name in double quotes";
                    return Err(mistake(side, message));
                }
            }
        }
        self.apply(operation, &[left, right])
    }

    fn in_list(&mut self, value: &Expr, list: &[Expr]) -> Result<Parts, Mistake> {
        let (mut literals, mut operands) = (Vec::new(), vec![value]);
        for item in list {
            match literal(item)? {
                Some(literal) => literals.push(literal),
                None => operands.push(item),
            }
        }
        self.apply(Operation::In(Box::new(Set::new(literals))), &operands)
    }

    fn call(&mut self, expression: &Expr, call: &ast::Function) -> Result<Parts, Mistake> {
        let (Some(name), FunctionArguments::List(list)) = (function_name(call), &call.args) else {
            return Err(unsupported(expression));
        };
        let known = FUNCTIONS.into_iter().find(|known| name.value.eq_ignore_ascii_case(known.0));
        let Some((name, function, counts)) = known else {
            let (name, names) = (excerpt(&name.value), FUNCTIONS.map(|known| known.0).join(", "));
            let message = format!("no function {name:?}; the functions are {names}");
            return Err(mistake(expression, message));
        };
        let mut arguments = Vec::new();
        for argument in &list.args {
            match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)) => arguments.push(argument),
                _ => return Err(unsupported(expression)),
            }
        }
        if !counts.contains(&arguments.len()) {
            let wanted = match counts.into_inner() {
                (1, 1) => "1 argument".into(),
                (least, usize::MAX) => format!("{least} or more arguments"),
                (count, _) => format!("{count} arguments"),
            };
            let given = arguments.len();
            return Err(mistake(expression, format!("{name} takes {wanted}, not {given}")));
        }
        self.apply(Operation::Call(function), &arguments)
    }
}

fn is_negated(expression: &Expr) -> bool {
    match expression {
        Expr::IsNotNull(_) | Expr::IsNotTrue(_) | Expr::IsNotFalse(_) => true,
        Expr::Between { negated, .. }
        | Expr::In { negated, .. }
        | Expr::Like { negated, .. }
        | Expr::ILike { negated, .. } => *negated,
        _ => false,
    }
}

/// The terms of `a OR b OR c`, which the parser nests to the left.
fn chain<'a>(mut expression: &'a Expr, operator: &BinaryOperator) -> Vec<&'a Expr> {
    let mut terms = Vec::new();
    while let Expr::BinaryOp { left, op, right } = expression
        && op == operator
    {
        terms.push(&**right);
        expression = left;
    }
    terms.push(expression);
    terms.reverse();
    terms
}

fn binary_operation(operator: &BinaryOperator) -> Option<Operation> {
    Some(match operator {
        BinaryOperator::Eq => Operation::Compare(Comparison::Equal),
        BinaryOperator::NotEq => Operation::Compare(Comparison::NotEqual),
        BinaryOperator::Lt => Operation::Compare(Comparison::Less),
        BinaryOperator::LtEq => Operation::Compare(Comparison::LessOrEqual),
        BinaryOperator::Gt => Operation::Compare(Comparison::Greater),
        BinaryOperator::GtEq => Operation::Compare(Comparison::GreaterOrEqual),
        BinaryOperator::Plus => Operation::Arithmetic(Arithmetic::Add),
        BinaryOperator::Minus => Operation::Arithmetic(Arithmetic::Subtract),
        BinaryOperator::Multiply => Operation::Arithmetic(Arithmetic::Multiply),
        BinaryOperator::Divide => Operation::Arithmetic(Arithmetic::Divide),
        BinaryOperator::Modulo => Operation::Arithmetic(Arithmetic::Remainder),
        _ => return None,
    })
}

/// The value of an expression that is only a literal, which may be a negative number.
fn literal(expression: &Expr) -> Result<Option<Literal>, Mistake> {
    let (unsigned, is_negative) = match expression {
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => (&**expr, true),
        _ => (expression, false),
    };
    let Expr::Value(value) = unsigned else { return Ok(None) };
    Ok(Some(match &value.value {
        Value::Number(digits, _) => number(digits, is_negative)
            .ok_or_else(|| mistake(expression, "this number is too large"))?,
        _ if is_negative => return Ok(None),
        Value::Null => Literal::Null,
        Value::Boolean(value) => Literal::Boolean(*value),
        Value::SingleQuotedString(text) => Literal::String(text.clone()),
        _ => return Err(unsupported(expression)),
    }))
}

fn number(digits: &str, is_negative: bool) -> Option<Literal> {
    if digits.bytes().all(|digit| digit.is_ascii_digit()) {
        let integer: i128 = digits.parse().ok()?;
        return Some(Literal::Integer(if is_negative { -integer } else { integer }));
    }
    let float: f64 = digits.parse().ok()?;
    float.is_finite().then_some(Literal::Float(if is_negative { -float } else { float }))
}

fn like_pattern(
    pattern: &Expr,
    escape: Option<&Expr>,
    ignores_case: bool,
) -> Result<Pattern, Mistake> {
    let Some(Literal::String(text)) = literal(pattern)? else {
        return Err(mistake(pattern, "a pattern has to be a string in single quotes"));
    };
    let escape = match escape {
        None => None,
        Some(escape) => match literal(escape)? {
            Some(Literal::String(text)) if text.chars().count() == 1 => text.chars().next(),
            _ => return Err(mistake(escape, "ESCAPE takes one character in single quotes")),
        },
    };
    Pattern::new(&text, escape, ignores_case).map_err(|message| mistake(pattern, message))
}
