//! `strftime_now` with a frozen clock, so that a chat has the same tokens on every day and machine.

use minijinja::{Error, ErrorKind};

/// Formats midnight on 26 July 2024, the date that Llama 3's templates use when they have no clock.
pub(super) fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    let mut rest = format.chars().peekable();
    while let Some(character) = rest.next() {
        if character != '%' {
            text.push(character);
            continue;
        }
        let unpadded = rest.next_if_eq(&'-').is_some();
        let code = rest.next().unwrap_or('%');
        let Some(field) = field(code) else {
            return Err(Error::new(
                ErrorKind::InvalidOperation,
                format!("strftime_now does not know %{code}"),
            ));
        };
        text += if unpadded && field.len() == 2 {
            field.strip_prefix('0').unwrap_or(field)
        } else {
            field
        };
    }
    Ok(text)
}

fn field(code: char) -> Option<&'static str> {
    Some(match code {
        'Y' | 'G' => "2024",
        'y' | 'g' => "24",
        'C' => "20",
        'm' => "07",
        'B' => "July",
        'b' | 'h' => "Jul",
        'd' | 'e' => "26",
        'j' => "208",
        'A' => "Friday",
        'a' => "Fri",
        'u' | 'w' => "5",
        'U' => "29",
        'V' | 'W' => "30",
        'H' | 'M' | 'S' => "00",
        'I' => "12",
        'f' => "000000",
        'p' => "AM",
        'F' => "2024-07-26",
        'D' | 'x' => "07/26/24",
        'R' => "00:00",
        'T' | 'X' => "00:00:00",
        'c' => "Fri Jul 26 00:00:00 2024",
        // Python's `datetime.now()` has no time zone.
        'z' | 'Z' => "",
        'n' => "\n",
        't' => "\t",
        '%' => "%",
        _ => return None,
    })
}
