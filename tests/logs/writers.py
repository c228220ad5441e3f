"""Writes tables in the formats of other tools."""

import numpy as np


def labview(table, segment_rows=1_000, unit="", decimal="."):
    """Returns the text of a measurement file with one time column, and a header for each segment."""
    tags = [name for name in table if name != "Time"]
    rows = table[tags].set_index(np.arange(len(table)) / 4).rename_axis("X_Value")
    text = (
        "LabVIEW Measurement\t\nWriter_Version\t2\nReader_Version\t2\nSeparator\tTab\n"
        f"Decimal_Separator\t{decimal}\nMulti_Headings\tYes\nX_Columns\tOne\n***End_of_Header***\t\n"
    )
    for first in range(0, len(rows), segment_rows):
        part = rows.iloc[first : first + segment_rows]
        header = {"Samples": len(part), "Y_Unit_Label": unit, "X0": first / 4, "Delta_X": 0.25}
        lines = [key + f"\t{value}" * len(tags) + "\t" for key, value in header.items()]
        text += f"\t\nChannels\t{len(tags)}\t\n" + "\n".join(lines).replace(".", decimal)
        text += "\n***End_of_Header***\t\n" + part.to_csv(sep="\t", decimal=decimal)
    return text
