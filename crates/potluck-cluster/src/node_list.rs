use std::ops::RangeInclusive;

use potluck_core::{Error, Result};

use crate::{MAX_TASKS, quoted};

const MAX_RANGE: u64 = 65_536;
const MAX_NAME_BYTES: usize = 253;

/// Text, and the brackets after it if there are any.
struct Piece<'a> {
    text: &'a str,
    numbers: Vec<Numbers>,
}

struct Numbers {
    range: RangeInclusive<u64>,
    width: usize,
}

/// The names in a Slurm node list such as `gpu[01-04,7],login`, in order and with duplicates.
///
/// A range holds at most 65,536 names, and the list at most [`MAX_TASKS`], of 253 bytes each.
pub fn expand_node_list(text: &str) -> Result<Vec<String>> {
    let wrong = |why: String| Error::invalid(format!("the node list {} {why}", quoted(text)));
    let mut inside = false;
    let entries = text.split(|letter: char| {
        inside = letter == '[' || (inside && letter != ']');
        !inside && (letter == ',' || letter.is_whitespace())
    });
    let entries = entries.filter(|entry| !entry.is_empty()).map(pieces);
    let entries: Vec<_> = entries.collect::<Result<_, _>>().map_err(wrong)?;

    // Sizes are checked first, so that a refusal costs nothing.
    let names_in = |entry: &Vec<Piece>| entry.iter().map(Piece::count).fold(1, u64::saturating_mul);
    if entries.iter().map(names_in).fold(0, u64::saturating_add) > MAX_TASKS as u64 {
        return Err(wrong(format!("has more than {MAX_TASKS} names")));
    }
    if entries.iter().any(|entry| entry.iter().map(Piece::longest).sum::<usize>() > MAX_NAME_BYTES)
    {
        return Err(wrong(format!("has a name of more than {MAX_NAME_BYTES} bytes")));
    }
    let names = |entry: &Vec<Piece>| entry.iter().fold(vec![String::new()], Piece::extend);
    Ok(entries.iter().flat_map(names).collect())
}

fn pieces(entry: &str) -> Result<Vec<Piece<'_>>, String> {
    let mut pieces = Vec::new();
    for part in entry.split_inclusive(']') {
        pieces.push(match part.strip_suffix(']').and_then(|part| part.split_once('[')) {
            Some((text, list)) => {
                Piece { text, numbers: list.split(',').map(numbers).collect::<Result<_, _>>()? }
            }
            None if part.contains(['[', ']']) => return Err("has an unmatched bracket".into()),
            None => Piece { text: part, numbers: Vec::new() },
        });
    }
    Ok(pieces)
}

fn numbers(text: &str) -> Result<Numbers, String> {
    let text = text.trim();
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let number = |digits: &str| digits.parse::<u64>().ok().filter(|_| !digits.starts_with('+'));
    match (number(first), number(last)) {
        (Some(low), Some(high)) if low <= high && high - low < MAX_RANGE => {
            Ok(Numbers { range: low..=high, width: first.len() })
        }
        (Some(low), Some(high)) if low <= high => {
            Err(format!("has a range of more than {MAX_RANGE} names"))
        }
        _ => Err(format!("has {} where a number or a rising range belongs", quoted(text))),
    }
}

impl Piece<'_> {
    fn count(&self) -> u64 {
        self.numbers.iter().map(|it| it.range.end() - it.range.start() + 1).sum::<u64>().max(1)
    }

    fn longest(&self) -> usize {
        let digits = self.numbers.iter().map(|it| it.width.max(it.range.end().to_string().len()));
        self.text.len() + digits.max().unwrap_or(0)
    }

    fn extend(mut names: Vec<String>, piece: &Self) -> Vec<String> {
        names.iter_mut().for_each(|name| name.push_str(piece.text));
        if piece.numbers.is_empty() {
            return names;
        }
        let mut longer = Vec::new();
        for name in &names {
            for Numbers { range, width } in &piece.numbers {
                longer.extend(range.clone().map(|number| format!("{name}{number:0width$}")));
            }
        }
        longer
    }
}
