//! Finding unknown fields, and values of the wrong type.

use std::collections::HashMap;

use forebay_columns::{Column, Shapes, Values};
use forebay_plan::{DType, Shape};

use crate::{
    load::is_untyped,
    mistake::{Mistake, excerpt},
    scalar::{Arithmetic, Literal, Scalar},
    tree::{Function, Node, Operation, Tree},
};

/// The most fields that an error lists.
const MAX_LISTED_FIELDS: usize = 100;
const QUOTING_HINT: &str = "; a name with / or - in it takes double quotes";

/// The type of a field or an expression.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    /// Not known yet, or NULL. It fits everywhere.
    Unknown,
    Scalar(Scalar),
    /// A list or an array, with the type of its items if that is known.
    List(Option<Scalar>),
    /// Each record decides whether it has one value or an array.
    ScalarOrList(Scalar),
}

impl Type {
    pub fn of_field(dtype: DType, shape: &Shape) -> Self {
        let scalar = Scalar::of(dtype);
        match shape {
            Shape::Array(dims) if dims.is_empty() => Self::Scalar(scalar),
            Shape::Array(_) | Shape::Ragged(_) => Self::List(Some(scalar)),
            Shape::Unknown => Self::ScalarOrList(scalar),
        }
    }

    pub fn of_column(column: &Column) -> Self {
        let scalar = Scalar::of(column.dtype());
        match &column.values {
            _ if is_untyped(column) => Self::Unknown,
            Values::Strings(_) => Self::Scalar(scalar),
            Values::Dense(dense) if dense.shape.len() == 1 => Self::Scalar(scalar),
            Values::Dense(_) => Self::List(Some(scalar)),
            Values::Arrays(arrays) => match &arrays.shapes {
                Shapes::Same(dims) => Self::of_field(arrays.dtype, &Shape::fixed(dims)),
                Shapes::Each(_) => Self::ScalarOrList(scalar),
            },
            // Empty lists from a `map` have an arbitrary dtype.
            Values::Ragged(ragged) if ragged.items.rows() == 0 => Self::List(None),
            Values::Ragged(ragged) if is_untyped(&ragged.items) => Self::List(None),
            Values::Ragged(_) => Self::List(Some(scalar)),
        }
    }
}

/// The fields that a condition may use.
pub(crate) struct Scope<'a> {
    tree: &'a Tree,
    names: Vec<&'a str>,
    types: HashMap<&'a str, Type>,
    /// Whether there may be other fields too.
    is_open: bool,
}

impl<'a> Scope<'a> {
    pub fn new(tree: &'a Tree, fields: Vec<(&'a str, Type)>, is_open: bool) -> Self {
        let names = fields.iter().map(|field| field.0).collect();
        Self { tree, names, types: fields.into_iter().collect(), is_open }
    }

    /// Checks that `node` is true or false.
    pub fn condition(&self, node: &Node) -> Result<(), Mistake> {
        self.expect(node, Scalar::Boolean)
    }

    fn type_of(&self, node: &Node) -> Result<Type, Mistake> {
        let operands = &node.operands[..];
        let result = match &node.operation {
            Operation::Field { index, is_double_quoted } => {
                let name = self.tree.fields[*index].as_str();
                return match self.types.get(name) {
                    Some(found) => Ok(*found),
                    None if self.is_open => Ok(Type::Unknown),
                    None => {
                        Err(Mistake::new(node.location, self.no_field(name, *is_double_quoted)))
                    }
                };
            }
            Operation::Literal(Literal::Null) => return Ok(Type::Unknown),
            Operation::Literal(Literal::Boolean(_)) => Scalar::Boolean,
            Operation::Literal(Literal::Integer(_) | Literal::Float(_)) => Scalar::Number,
            Operation::Literal(Literal::String(_)) => Scalar::String,
            Operation::And | Operation::Or | Operation::Not | Operation::Is(_) => {
                self.expect_all(operands, Scalar::Boolean)?
            }
            Operation::IsNull => {
                self.type_of(&operands[0])?;
                Scalar::Boolean
            }
            Operation::Compare(_) | Operation::Between => self.comparison(node, Vec::new())?,
            Operation::In(set) => self.comparison(node, set.types())?,
            Operation::Like(_) => {
                self.expect_all(operands, Scalar::String)?;
                Scalar::Boolean
            }
            Operation::Negate | Operation::Arithmetic(_) => {
                self.expect_all(operands, Scalar::Number)?
            }
            Operation::Call(function) => return self.call(*function, node),
        };
        Ok(Type::Scalar(result))
    }

    fn call(&self, function: Function, node: &Node) -> Result<Type, Mistake> {
        let arguments = &node.operands[..];
        Ok(Type::Scalar(match function {
            Function::Abs => self.expect_all(arguments, Scalar::Number)?,
            Function::Lower | Function::Upper | Function::Trim => {
                self.expect_all(arguments, Scalar::String)?
            }
            Function::IsNan => {
                self.expect_all(arguments, Scalar::Number)?;
                Scalar::Boolean
            }
            Function::StartsWith | Function::EndsWith => {
                self.expect_all(arguments, Scalar::String)?;
                Scalar::Boolean
            }
            Function::Length => {
                self.item_type(&arguments[0])?;
                Scalar::Number
            }
            Function::Contains => {
                let item = self.item_type(&arguments[0])?;
                self.comparison_of(node, &arguments[1..], item.into_iter().collect())?
            }
            Function::Coalesce => {
                let mut common = None;
                for argument in arguments {
                    match common {
                        Some(common) => self.expect(argument, common)?,
                        None => common = self.scalar(argument)?,
                    }
                }
                return Ok(common.map_or(Type::Unknown, Type::Scalar));
            }
        }))
    }

    /// The type of a node that has to be a single value, if that is known.
    fn scalar(&self, node: &Node) -> Result<Option<Scalar>, Mistake> {
        match self.type_of(node)? {
            Type::Unknown => Ok(None),
            Type::Scalar(scalar) | Type::ScalarOrList(scalar) => Ok(Some(scalar)),
            Type::List(_) => {
                let subject = self.subject(node);
                let message = format!("{subject} is a list or an array; use length or contains");
                Err(Mistake::new(node.location, message))
            }
        }
    }

    /// What can be searched for in a node that has to be a string or a list, if that is known.
    fn item_type(&self, node: &Node) -> Result<Option<Scalar>, Mistake> {
        match self.type_of(node)? {
            Type::Unknown => Ok(None),
            Type::List(item) => Ok(item),
            Type::ScalarOrList(item) | Type::Scalar(item @ Scalar::String) => Ok(Some(item)),
            Type::Scalar(found) => Err(self.wrong_type(node, found, "a string or a list")),
        }
    }

    fn expect(&self, node: &Node, wanted: Scalar) -> Result<(), Mistake> {
        match self.scalar(node)? {
            Some(found) if found != wanted && wanted == Scalar::Boolean => {
                Err(self.wrong_type(node, found, "true or false; compare it with something"))
            }
            Some(found) if found != wanted => Err(self.wrong_type(node, found, wanted.name())),
            _ => Ok(()),
        }
    }

    /// Gives back `wanted`, which is also the result of most operations.
    fn expect_all(&self, nodes: &[Node], wanted: Scalar) -> Result<Scalar, Mistake> {
        for node in nodes {
            self.expect(node, wanted)?;
        }
        Ok(wanted)
    }

    fn comparison(&self, node: &Node, others: Vec<Scalar>) -> Result<Scalar, Mistake> {
        self.comparison_of(node, &node.operands, others)
    }

    /// Checks that `operands` and values of other `types` can all be compared with each other.
    fn comparison_of(
        &self,
        node: &Node,
        operands: &[Node],
        mut types: Vec<Scalar>,
    ) -> Result<Scalar, Mistake> {
        for operand in operands {
            types.extend(self.scalar(operand)?);
        }
        // Booleans compare with numbers, as 0 and 1.
        match types.iter().find(|&&found| found != Scalar::String) {
            Some(other) if types.contains(&Scalar::String) => {
                let hint = operands.iter().find_map(quoting_hint).unwrap_or("");
                let message = format!("a string cannot be compared with {}{hint}", other.name());
                Err(Mistake::new(node.location, message))
            }
            _ => Ok(Scalar::Boolean),
        }
    }

    fn wrong_type(&self, node: &Node, found: Scalar, wanted: &str) -> Mistake {
        let (subject, hint) = (self.subject(node), quoting_hint(node).unwrap_or(""));
        let message = format!("{subject} is {}, but has to be {wanted}{hint}", found.name());
        Mistake::new(node.location, message)
    }

    fn subject(&self, node: &Node) -> String {
        match node.operation {
            Operation::Field { index, .. } => format!("field {:?}", self.tree.fields[index]),
            _ => "this".into(),
        }
    }

    fn no_field(&self, name: &str, is_double_quoted: bool) -> String {
        let listed = self.names.iter().take(MAX_LISTED_FIELDS).map(|name| format!("{name:?}"));
        let mut fields = listed.collect::<Vec<_>>().join(", ");
        if self.names.len() > MAX_LISTED_FIELDS {
            fields += &format!(" and {} more", self.names.len() - MAX_LISTED_FIELDS);
        }
        let begins_with_name = |field: &&str| {
            field.strip_prefix(name).is_some_and(|rest| rest.starts_with(['/', '-']))
        };
        let hint = if is_double_quoted {
            "; double quotes name a field, and a string takes single quotes"
        } else if self.names.iter().any(begins_with_name) {
            QUOTING_HINT
        } else {
            ""
        };
        format!("no field {:?}; the fields are {fields}{hint}", excerpt(name))
    }
}

/// A hint for arithmetic that may be meant as one name, such as `image/class/label`.
fn quoting_hint(node: &Node) -> Option<&'static str> {
    let Operation::Arithmetic(Arithmetic::Divide | Arithmetic::Subtract) = node.operation else {
        return None;
    };
    matches!(node.operands[1].operation, Operation::Field { .. }).then_some(QUOTING_HINT)
}
