//! Random conditions on random tables, against a model that takes one row at a time.

use std::cmp::Ordering;

use forebay_columns::Bounds;
use forebay_plan::Draws;

use super::*;
use crate::tests::{booleans, numbers, strings};

const INTEGERS: [i64; 9] = [i64::MIN, -3, -1, 0, 1, 2, 1 << 53, (1 << 53) + 1, i64::MAX];
const UNSIGNED: [u64; 5] = [0, 2, (1 << 53) + 1, 1 << 63, u64::MAX];
const FLOATS: [f64; 9] = [-3.0, -0.0, 0.0, 0.1, 0.7, 2.0, 9007199254740992.0, 9.3e18, f64::NAN];
const LETTERS: [char; 6] = ['a', 'b', 'é', 'É', '_', '%'];

#[derive(Clone)]
struct Row {
    signed: Option<i64>,
    unsigned: Option<u64>,
    narrow: Option<f32>,
    wide: Option<f64>,
    text: Option<String>,
    flag: Option<bool>,
}

#[derive(Clone, Copy)]
enum Number {
    Integer(i128),
    Narrow(f32),
    Wide(f64),
    Literal(f64),
}

impl Number {
    fn float(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Narrow(value) => value.into(),
            Self::Wide(value) | Self::Literal(value) => value,
        }
    }

    fn order(self, other: Self) -> Ordering {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a.cmp(&b),
            (Self::Integer(a), b) if b.float().abs() < 1e38 => {
                let whole = b.float().floor();
                a.cmp(&(whole as i128)).then(whole.partial_cmp(&b.float()).unwrap())
            }
            (Self::Narrow(a), Self::Literal(b)) => a.partial_cmp(&(b as f32)).unwrap(),
            (Self::Integer(_), _) => 0.0.partial_cmp(&other.float()).unwrap(),
            (_, Self::Integer(_)) | (Self::Literal(_), Self::Narrow(_)) => {
                other.order(self).reverse()
            }
            _ => self.float().partial_cmp(&other.float()).unwrap(),
        }
    }

    fn apply(self, operator: char, other: Self) -> Option<Self> {
        let floats = |a: f64, b: f64| match operator {
            '+' => a + b,
            '-' => a - b,
            '*' => a * b,
            '%' => a % b,
            _ if b == 0.0 => f64::NAN,
            _ => a / b,
        };
        let narrowed = |number| match number {
            Self::Literal(value) => f64::from(value as f32),
            _ => number.float(),
        };
        let result = match (self, other, operator) {
            (Self::Integer(a), Self::Integer(b), '+') => Self::Integer(a + b),
            (Self::Integer(a), Self::Integer(b), '-') => Self::Integer(a - b),
            (Self::Integer(a), Self::Integer(b), '*') => Self::Integer(a * b),
            (Self::Integer(a), Self::Integer(b), '%') => Self::Integer(a.checked_rem(b)?),
            (Self::Narrow(_), b, _) | (b, Self::Narrow(_), _) if !matches!(b, Self::Wide(_)) => {
                Self::Narrow(floats(narrowed(self), narrowed(other)) as f32)
            }
            _ => Self::Wide(floats(self.float(), other.float())),
        };
        result.unless_nan()
    }

    fn unless_nan(self) -> Option<Self> {
        (!self.float().is_nan()).then_some(self)
    }
}

/// SQL text, and its meaning for a row.
type Term<T> = (String, Box<dyn Fn(&Row) -> Option<T>>);

fn term<T>(text: impl ToString, model: impl Fn(&Row) -> Option<T> + 'static) -> Term<T> {
    (text.to_string(), Box::new(model))
}

fn pick<T: Copy>(draws: &mut Draws, items: &[T]) -> T {
    items[draws.below(items.len() as u64) as usize]
}

fn word(draws: &mut Draws, longest: u64) -> String {
    (0..draws.below(longest + 1)).map(|_| pick(draws, &LETTERS)).collect()
}

fn number(draws: &mut Draws, depth: u32) -> Term<Number> {
    match draws.below(if depth == 0 { 6 } else { 10 }) {
        0 => term("signed", |row| Some(Number::Integer(row.signed?.into()))),
        1 => term("unsigned", |row| Some(Number::Integer(row.unsigned?.into()))),
        2 => term("narrow", |row| Number::Narrow(row.narrow?).unless_nan()),
        3 => term("wide", |row| Number::Wide(row.wide?).unless_nan()),
        4 => {
            let value = pick(draws, &INTEGERS);
            term(value, move |_| Some(Number::Integer(value.into())))
        }
        5 => {
            let value = pick(draws, &FLOATS[..FLOATS.len() - 1]);
            term(format!("{value:?}"), move |_| Some(Number::Literal(value)))
        }
        6 => {
            let (sql, text) = text(draws);
            let length = move |row: &Row| Some(Number::Integer(text(row)?.chars().count() as i128));
            term(format!("length({sql})"), length)
        }
        7 => {
            let (sql, value) = number(draws, depth - 1);
            term(format!("({sql} * 3)"), move |row| value(row)?.apply('*', Number::Integer(3)))
        }
        _ => {
            let (left, right) = (number(draws, depth - 1), number(draws, depth - 1));
            let operator = pick(draws, &['+', '-', '/', '%']);
            let sql = format!("({} {operator} {})", left.0, right.0);
            term(sql, move |row| left.1(row)?.apply(operator, right.1(row)?))
        }
    }
}

fn text(draws: &mut Draws) -> Term<String> {
    let literal = word(draws, 2);
    match draws.below(6) {
        0 | 1 => term(format!("'{literal}'"), move |_| Some(literal.clone())),
        2 => term("lower(text)", |row| Some(row.text.as_ref()?.to_lowercase())),
        3 => term(format!("coalesce(text, '{literal}')"), move |row| {
            row.text.clone().or(Some(literal.clone()))
        }),
        _ => term("text", |row| row.text.clone()),
    }
}

fn like(text: &[char], pattern: &[char]) -> bool {
    match (text, pattern) {
        (_, []) => text.is_empty(),
        (_, ['%', rest @ ..]) => (0..=text.len()).any(|start| like(&text[start..], rest)),
        ([], _) => false,
        ([first, text @ ..], [wanted, rest @ ..]) => {
            (*wanted == '_' || wanted == first) && like(text, rest)
        }
    }
}

/// `AND` of the truths if `decisive` is false, and `OR` if it is true.
fn join(truths: &[Option<bool>], decisive: bool) -> Option<bool> {
    if truths.contains(&Some(decisive)) {
        Some(decisive)
    } else {
        (!truths.contains(&None)).then_some(!decisive)
    }
}

/// A comparison, `IN`, `BETWEEN` or `IS NULL` of such values.
fn predicate<T: 'static>(
    draws: &mut Draws,
    value: impl Fn(&mut Draws) -> Term<T>,
    order: fn(T, T) -> Ordering,
) -> Term<bool> {
    let [(a_sql, a), (b_sql, b), (c_sql, c)] = [(); 3].map(|()| value(draws));
    let test =
        move |a: Option<T>, test: fn(Ordering) -> bool, b: Option<T>| Some(test(order(a?, b?)));
    let comparisons: [(&str, fn(_) -> _); 6] = [
        ("=", Ordering::is_eq),
        ("!=", Ordering::is_ne),
        ("<", Ordering::is_lt),
        ("<=", Ordering::is_le),
        (">", Ordering::is_gt),
        (">=", Ordering::is_ge),
    ];
    match draws.below(6) {
        0 => term(format!("{a_sql} IS NULL"), move |row| Some(a(row).is_none())),
        1 => term(format!("{a_sql} IN ({b_sql}, {c_sql})"), move |row| {
            join(&[b(row), c(row)].map(|item| test(a(row), Ordering::is_eq, item)), true)
        }),
        2 => term(format!("{a_sql} BETWEEN {b_sql} AND {c_sql}"), move |row| {
            let above = test(a(row), Ordering::is_ge, b(row));
            join(&[above, test(a(row), Ordering::is_le, c(row))], false)
        }),
        _ => {
            let (operator, holds) = pick(draws, &comparisons);
            term(format!("{a_sql} {operator} {b_sql}"), move |row| test(a(row), holds, b(row)))
        }
    }
}

fn condition(draws: &mut Draws, depth: u32) -> Term<bool> {
    match draws.below(if depth == 0 { 6 } else { 11 }) {
        0 => term("flag", |row| row.flag),
        1 => predicate(draws, |draws| number(draws, 2), Number::order),
        2 | 3 => predicate(draws, |draws| number(draws, 0), Number::order),
        4 => predicate(draws, text, |a, b| a.cmp(&b)),
        5 => {
            let pattern = (0..draws.below(7)).map(|_| pick(draws, &['%', '%', '_', 'a', 'É']));
            let (pattern, ignores_case): (String, _) = (pattern.collect(), draws.chance(0.5));
            let sql = format!("text {} '{pattern}'", if ignores_case { "ILIKE" } else { "LIKE" });
            let letters = move |text: &str| -> Vec<char> {
                if ignores_case { text.to_lowercase() } else { text.into() }.chars().collect()
            };
            term(sql, move |row| Some(like(&letters(row.text.as_ref()?), &letters(&pattern))))
        }
        6 => {
            let (sql, inner) = condition(draws, depth - 1);
            term(format!("NOT ({sql})"), move |row| Some(!inner(row)?))
        }
        7 => {
            let (sql, inner) = condition(draws, depth - 1);
            term(format!("({sql}) IS NOT FALSE"), move |row| Some(inner(row) != Some(false)))
        }
        _ => {
            let (left, right) = (condition(draws, depth - 1), condition(draws, depth - 1));
            let is_or = draws.chance(0.5);
            let sql = format!("({} {} {})", left.0, if is_or { "OR" } else { "AND" }, right.0);
            term(sql, move |row| join(&[left.1(row), right.1(row)], is_or))
        }
    }
}

fn row(draws: &mut Draws) -> Row {
    Row {
        signed: Some(pick(draws, &INTEGERS)).filter(|_| draws.chance(0.85)),
        unsigned: Some(pick(draws, &UNSIGNED)).filter(|_| draws.chance(0.85)),
        narrow: Some(pick(draws, &FLOATS) as f32).filter(|_| draws.chance(0.85)),
        wide: Some(pick(draws, &FLOATS)).filter(|_| draws.chance(0.85)),
        text: Some(word(draws, 5)).filter(|_| draws.chance(0.85)),
        flag: Some(draws.chance(0.5)).filter(|_| draws.chance(0.85)),
    }
}

fn table(rows: &[Row]) -> Table {
    fn each<'a, T>(rows: &'a [Row], field: fn(&'a Row) -> T) -> Vec<T> {
        rows.iter().map(field).collect()
    }
    let mut table = Table::new(rows.len());
    table.set("signed", numbers(&each(rows, |row| row.signed)));
    table.set("unsigned", numbers(&each(rows, |row| row.unsigned)));
    table.set("narrow", numbers(&each(rows, |row| row.narrow)));
    table.set("wide", numbers(&each(rows, |row| row.wide)));
    table.set("text", strings(DType::Str, &each(rows, |row| row.text.as_deref())));
    table.set("flag", booleans(&each(rows, |row| row.flag)));
    table
}

fn statistics(rows: &[Row], name: &str) -> Statistics {
    fn of<T: Clone + PartialOrd>(
        rows: &[Row],
        dtype: DType,
        field: fn(&Row) -> Option<T>,
        bounds: fn(T, T) -> Bounds,
    ) -> Statistics {
        let mut values: Vec<_> = rows.iter().filter_map(field).collect();
        values.sort_by(|a, b| a.partial_cmp(b).unwrap());
        let nulls = Some((rows.len() - values.len()) as u64);
        let bounds = values.first().zip(values.last()).map(|(a, b)| bounds(a.clone(), b.clone()));
        Statistics { dtype, rows: rows.len() as u64, nulls, bounds }
    }
    fn real(value: f64) -> Option<f64> {
        (!value.is_nan()).then_some(value)
    }
    match name {
        "signed" => of(rows, DType::I64, |row| Some(row.signed?.into()), Bounds::Integers),
        "unsigned" => of(rows, DType::U64, |row| Some(row.unsigned?.into()), Bounds::Integers),
        "narrow" => of(rows, DType::F32, |row| real(row.narrow?.into()), Bounds::Floats),
        "wide" => of(rows, DType::F64, |row| real(row.wide?), Bounds::Floats),
        "text" => of(rows, DType::Str, |row| Some(row.text.clone()?.into()), Bounds::Bytes),
        _ => of(rows, DType::Bool, |row| Some(row.flag?.into()), Bounds::Integers),
    }
}

#[test]
fn evaluation_agrees_with_the_model() {
    for seed in 0..1500 {
        let draws = &mut Draws::new(seed);
        let count = if seed % 50 == 0 { 1025 } else { draws.below(40) };
        let rows: Vec<_> = (0..count).map(|_| row(draws)).collect();
        let (table, (sql, model)) = (table(&rows), condition(draws, 3));
        // The second tells false from NULL.
        for (sql, wanted) in [(sql.clone(), true), (format!("NOT ({sql})"), false)] {
            let expected: Vec<_> = rows.iter().map(|row| model(row) == Some(wanted)).collect();
            let kept = Condition::parse(&sql).unwrap().evaluate(&table).unwrap().unwrap();
            assert_eq!(kept, expected, "seed {seed}: {sql}");
        }
    }
}

#[test]
fn a_decision_never_contradicts_evaluation() {
    let mut decisions = [0, 0];
    for seed in 0..1500 {
        let draws = &mut Draws::new(seed);
        let sql = condition(draws, 2).0;
        let condition = Condition::parse(&sql).unwrap();
        for _ in 0..8 {
            // The statistics may be those of a row group of which the table is a part.
            let group: Vec<_> = (0..=draws.below(3)).map(|_| row(draws)).collect();
            let part = &group[draws.below(group.len() as u64) as usize..];
            let (has_nulls, has_bounds) = (draws.chance(0.8), draws.chance(0.9));
            let decision = condition.decide(&|name| {
                let known = statistics(&group, name);
                let nulls = known.nulls.filter(|_| has_nulls);
                Some(Statistics { nulls, bounds: known.bounds.filter(|_| has_bounds), ..known })
            });
            let Some(is_kept) = decision else { continue };
            let kept = condition.evaluate(&table(part)).unwrap().unwrap();
            assert_eq!(kept, vec![is_kept; part.len()], "seed {seed}: {sql}");
            decisions[usize::from(is_kept)] += 1;
        }
    }
    assert!(decisions.iter().all(|&count| count > 1000), "{decisions:?}");
}
